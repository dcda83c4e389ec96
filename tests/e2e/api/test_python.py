"""The Python module, and the command that pip installs."""

import datetime
import inspect
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import textwrap

import oracle
import product
import psutil
import pytest
import torch

datasets = pytest.importorskip("datasets")

sys.path.insert(0, product.PACKAGE["PYTHONPATH"])
zerotrain = pytest.importorskip("zerotrain")

pytestmark = product.needs_package

FLAGS = product.DEVICE_FLAGS | {"dtype": "fp32"}


def start_python(code, **options):
    line = [sys.executable, "-c", "import zerotrain\n" + textwrap.dedent(code)]
    return subprocess.Popen(
        line, env=os.environ | product.PACKAGE, stdout=subprocess.PIPE, text=True, **options
    )


def test_the_keywords_are_the_tables():
    line = [sys.executable, product.ROOT / "python/write_flags.py", product.BIN / "zerotrain"]
    written = (product.ROOT / "python/zerotrain/flags.py").read_text()
    assert written == subprocess.check_output(line, text=True), "run python/write_flags.py"
    assert {"max_steps", "no_shuffle", "on_step"} < inspect.signature(
        zerotrain.train
    ).parameters.keys()
    assert f"zerotrain {zerotrain.__version__} " in product.run("--version").stdout


@pytest.mark.parametrize("form", ["path", "records", "dataset", "sources"])
def test_a_run(harness, out, form):
    samples = [{"labels": s["input_ids"]} | s for s in harness.samples]
    data = {
        "path": harness.data,
        "records": iter(samples),
        "dataset": datasets.Dataset.from_list(samples[::-1]).select(range(len(samples))[::-1]),
        "sources": [samples[:5], datasets.Dataset.from_list(samples[5:])],
    }[form]
    recipe, seen = oracle.BRIEF, []
    config = {
        "train_batch_size": recipe.batch,
        "optimizer": {"type": "AdamW", "params": recipe.optimizer_parameters},
    }
    result = zerotrain.train(
        model=harness.model(),
        data=data,
        output=out,
        config=config,
        set={"gradient_clipping": recipe.clip},
        max_steps=recipe.steps,
        no_shuffle=True,
        packing=False,
        seed=None,
        on_step=seen.append,
        **FLAGS | {"nproc": 2},
    )
    oracle.assert_matches(
        oracle.trajectory_of(product.Run(result.output, "")), harness.reference("llama", recipe)
    )
    assert result.model == out / "model" and result.report.exists()
    assert json.dumps(seen, sort_keys=True) == json.dumps(result.metrics, sort_keys=True)


def test_the_other_commands(harness, out, tmp_path):
    model = oracle.load(harness.model())
    evaluation = zerotrain.evaluate(model=harness.model(), data=harness.samples, **FLAGS)
    assert evaluation.loss == pytest.approx(
        oracle.mean_loss(model, harness.samples).item(), rel=1e-4
    )

    generation = zerotrain.generate(
        model=harness.model(), prompt="--help [a,b]\n", max_new_tokens=4, **FLAGS
    )
    prompt = torch.tensor([generation.details["prompt_token_ids"]])
    assert prompt.shape == (1, 13)
    assert generation.token_ids == model.generate(prompt, max_new_tokens=4)[0, 13:].tolist()

    many = {"model": harness.model(), "max_new_tokens": 4, **FLAGS}
    first, second = zerotrain.generate(prompt=["--help [a,b]\n", "Low"], **many)
    assert (first.token_ids, first.text) == (generation.token_ids, generation.text)
    assert first.logprobs == pytest.approx(generation.logprobs, rel=1e-4)
    assert zerotrain.generate(prompt=prompt[0].tolist(), **many).token_ids == first.token_ids
    assert len(zerotrain.generate(prompt="Low", num_generations=2, **many)) == 2
    records = [{"prompt": "Low", "answer": text} for text in (second.text, "High")]
    assert zerotrain.generate(data=records, **many)[1].details["answer"] == "High"
    assert zerotrain.evaluate(data=records, metric="exact", **many).accuracy == 0.5
    assert zerotrain.data(harness.samples, model=harness.model())["records"] == len(harness.samples)

    assert zerotrain.plan(model=harness.model(), gpu_memory="24GiB").fits
    refused = zerotrain.plan(model=harness.model(), gpu_memory="1MiB")
    assert not refused.fits and refused.explanation

    run = zerotrain.train(
        **harness.flags(output=out, lora_rank=2, lora_targets=["q_proj", "v_proj"], max_steps=1),
        **FLAGS,
    )
    oracle.load(zerotrain.consolidate(run.model, tmp_path / "merged", dtype="fp32").model)


def test_failures_are_exceptions(harness, out):
    flags = harness.flags(output=out, **FLAGS | {"nproc": 2})
    with pytest.raises(zerotrain.InputError, match="did you mean max_steps"):
        zerotrain.train(max_step=1, **flags)
    with pytest.raises(ValueError, match=r"data-1\.jsonl, line 2"):
        zerotrain.train(**flags | {"data": [{"input_ids": [1, 2]}, {"question": "?"}]})
    with pytest.raises(zerotrain.InputError, match="give one split"):
        zerotrain.train(
            **flags
            | {"data": datasets.DatasetDict(train=datasets.Dataset.from_list([{"text": "a"}]))}
        )
    with pytest.raises(zerotrain.CapacityError, match="--no-fit-check"):
        zerotrain.train(host_memory="1MiB", **flags)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"shuffle": False}, "did you mean no_shuffle"),
        ({"resume": True}, 'resume="auto"'),
        ({"lr": [1, 2]}, "lr takes one value"),
    ],
)
def test_no_keyword_is_misread(harness, out, keywords, cause):
    with pytest.raises(zerotrain.InputError, match=cause):
        zerotrain.train(**harness.flags(output=out, **keywords))


def test_columns_that_are_not_read_may_hold_anything(harness):
    records = [{"input_ids": [4, 5, 6], "score": math.nan, "day": datetime.date(2020, 1, 1)}]
    assert zerotrain.evaluate(model=harness.model(), data=records, **FLAGS).target_tokens == 2


def test_an_exception_in_the_callback_saves_the_run(harness, out):
    with pytest.raises(ZeroDivisionError) as raised:
        zerotrain.train(
            **harness.flags(output=out, max_steps=10**6, on_step=lambda metrics: 1 / 0), **FLAGS
        )
    assert "stopped on request after saving" in raised.value.__notes__[0]
    assert all("zerotrain" not in p.name() for p in psutil.Process().children())


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_ranks_save_and_end_with_the_interpreter(harness, out, ranks, ending):
    flags = (
        {key: str(value) for key, value in harness.flags(output=out).items()}
        | FLAGS
        | {"nproc": ranks}
    )
    announce = "lambda m: m['step'] > 1 or print(flush=True)"
    # Tests that run in a shell's background inherit SIGINT as ignored.
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += f"zerotrain.train(max_steps=10**6, on_step={announce}, **{flags})"
    with start_python(code, start_new_session=True, stderr=subprocess.PIPE) as python:
        python.stdout.readline()
        processes = psutil.Process(python.pid).children(recursive=True)
        os.killpg(python.pid, ending)  # as a terminal and Jupyter do
        log = python.communicate(timeout=60)[1]
    alive = psutil.wait_procs(processes, timeout=0 if ending == signal.SIGINT else 10)[1]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    assert (out / f"checkpoints/step-{product.read_metrics(out)[-1]['step']}").exists()
    assert ending == signal.SIGKILL or "KeyboardInterrupt\nstopped on request after saving" in log


def test_another_torch_is_one_clear_message(tmp_path):
    shutil.copytree(product.BIN.parent / "python", tmp_path, symlinks=True, dirs_exist_ok=True)
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text("__version__ = '2.1.0+cu121'\ncuda = '12.1'")
    done = subprocess.run(
        [sys.executable, "-m", "zerotrain", "--version"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and done.stderr.count("\n") == 1
    assert "this environment has torch 2.1.0+cu121" in product.the_error(done.stderr)
