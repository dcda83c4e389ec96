"""Where samples have one length or are long, a trial chooses between cuDNN and flash attention."""

import json
import random
from dataclasses import replace

import gpus
import oracle
import product
import pytest
import tiny
from dummy_weights import write_dummy_model
from matrix import quick_ones_of
from oracle import Recipe

pytestmark = gpus.needed

LENGTH = 24
RECIPE = Recipe(dtype="bf16")
CUDNN = f"attention uses cuDNN where all samples have {LENGTH} tokens, and otherwise the flash"
FLASH = "attention uses the flash kernel"


@pytest.fixture(scope="module")
def samples(harness):
    rng = random.Random(0)
    rows = [[rng.randrange(tiny.VOCABULARY) for _ in range(LENGTH)] for _ in harness.samples]
    return [{"input_ids": row, "labels": row} for row in rows]


@pytest.fixture
def train(harness, samples, tmp_path):
    data = product.write_jsonl(tmp_path / "data.jsonl", samples)

    def train(output, name="llama-64", ranks=1, **flags):
        options = {"data": data, **gpus.flags(ranks, capability=90), **flags}
        return harness.train(output, name, RECIPE, **options)

    return train


def with_cudnn(fault):
    return {"BROKEN_CUDNN": fault, "LD_PRELOAD": str(product.BIN / "libbroken_attention.so")}


def test_cudnn_trains_as_pytorch_does(harness, samples, train, out):
    run = train(out, ranks=2, attention="cudnn")
    assert CUDNN in run.log
    pytorch, exact = (
        oracle.train(oracle.load(harness.model("llama-64")), samples, replace(RECIPE, dtype=dtype))
        for dtype in ("bf16", "fp32")
    )
    oracle.assert_as_accurate(oracle.trajectory_of(run), pytorch, exact)


@pytest.mark.parametrize(("slow", "taken"), [("flash", CUDNN), ("cudnn", FLASH)])
def test_the_faster_is_taken_and_a_resume_keeps_it(train, out, slow, taken):
    assert taken in train(out, env=with_cudnn(f"slow {slow}"), max_steps=1, save_steps=1).log
    manifest = json.loads((out / "checkpoints/step-1/manifest.json").read_text())
    assert manifest.get("cudnn_attention", False) == (slow == "flash")
    other = "cudnn" if slow == "flash" else "flash"
    assert taken in train(out, env=with_cudnn(f"slow {other}"), max_steps=2, resume="auto").log


def test_the_flag_overrules_the_timing(train, out):
    assert FLASH in train(out, env=with_cudnn("slow flash"), max_steps=1, attention="flash").log


def test_cudnn_is_not_tried_at_a_length_where_its_backward_can_give_nan(train, tmp_path, out):
    data = product.write_jsonl(tmp_path / "64.jsonl", [{"input_ids": list(range(64))}] * 36)
    assert FLASH in train(out, data=data, env=with_cudnn("slow flash"), max_steps=1).log


def test_no_rank_takes_cudnn_if_it_is_wrong_on_one(train, out):
    log = train(out, ranks=2, env=with_cudnn("is wrong"), max_steps=1).log
    assert FLASH in log and "warning: attention cannot use cuDNN here: it gives wrong" in log


@pytest.fixture
def train_on_ragged(tmp_path):
    """Trains two layers of Llama-3.1-8B's shape on H100s. Returns the log and rank 0's report."""
    rng = random.Random(0)
    records = [{"input_ids": [7] * rng.randint(100, 4096)} for _ in range(63)]
    data = product.write_jsonl(tmp_path / "data.jsonl", [*records, {"input_ids": [7] * 4096}])
    model = write_dummy_model(tmp_path / "model", "8b-two-layers")
    report = tmp_path / "report.json"

    def train(ranks=1, **flags):
        line = [gpus.SIMULATOR, "--gpus", ranks, "--gpu", "h100", "--no-values", "--report", report]
        flags |= {"prefix": [*map(str, line), "--"], "device": "cuda", "nproc": ranks}
        flags |= {"model": model, "data": data, "seq_len": 4096, "micro_batch": 4, "dtype": "bf16"}
        flags |= {"peak_tflops": 989, "no_export": True, "overwrite": True}
        return product.run("train", output=tmp_path / "out", **flags).stderr, gpus.counts(report)[0]

    return train


@pytest.mark.parametrize("packing", quick_ones_of([False, True], quick=[True]))
def test_long_ragged_samples_take_a_few_plans_and_less_time(train_on_ragged, packing):
    def steps_after_the_first(attention):
        (log, first), (_, all_steps) = (
            train_on_ragged(attention=attention, max_steps=steps, packing=packing)
            for steps in (1, 7)
        )
        seconds = all_steps["estimated_seconds"] - first["estimated_seconds"]
        return log, seconds, (first["cudnn_plans"], all_steps["cudnn_plans"])

    log, with_cudnn, plans = steps_after_the_first("cudnn")
    assert "cuDNN for sequences of 1448 to 4096 tokens, and otherwise the flash kernel" in log
    assert plans == (14, 14)  # forward and backward, at seven lengths from 1,536 to 4,096
    _, with_flash, plans = steps_after_the_first("flash")
    assert plans == (0, 0)
    assert with_cudnn < 0.99 * with_flash


def test_start_up_checks_each_padded_length_on_each_rank(train_on_ragged):
    env = with_cudnn("refuses 1536")
    log, _ = train_on_ragged(ranks=2, attention="cudnn", max_steps=1, env=env, status=2)
    assert "cannot be had, since cuDNN has no plan" in product.the_error(log)


@pytest.mark.full
def test_padded_samples_train_as_with_flash(harness, tmp_path):
    """Only this many heads make samples as short as these worth a call of their own."""
    model = tmp_path / "model"
    sizes = {"num_attention_heads": 64, "num_key_value_heads": 2, "num_hidden_layers": 1}
    tiny.make_model("llama-128", hidden_size=64, **sizes).save_pretrained(model)
    rng = random.Random(0)
    samples = [{"input_ids": rng.choices(range(tiny.VOCABULARY), k=n)} for n in (1088, 9)]
    flags = {"model": model, "data": product.write_jsonl(tmp_path / "data.jsonl", samples)}
    flags |= {"micro_batch": 2, "seq_len": 1088, "export_dtype": "fp32"}
    recipe = Recipe(steps=1, batch=2, optimizer="SGD", lr=1, weight_decay=0, clip=1e9, dtype="bf16")
    cudnn, flash = (
        harness.train(
            tmp_path / k, recipe=recipe, attention=k, **flags, **gpus.flags(capability=90)
        )
        for k in ("cudnn", "flash")
    )
    assert "cuDNN for sequences of 1024 to 1088 tokens" in cudnn.log
    for name, start in product.read_weights(model).items():
        ours, expected = cudnn.weights[name] - start, flash.weights[name] - start
        assert (ours - expected).norm() <= 0.01 * expected.norm(), name


@pytest.mark.parametrize(
    ("attention", "machine", "cause"),
    [
        ("cudnn", gpus.flags(capability=90), "in samples of one length or of at least"),
        ("flash", gpus.flags(capability=75), "cannot be had on this"),
        ("cudnn", {"device": "cpu"}, "is for GPUs"),
    ],
)
def test_a_kernel_that_cannot_be_had_is_refused(harness, out, attention, machine, cause):
    flags = harness.flags("llama-64", output=out, dtype="fp16", attention=attention, **machine)
    assert cause in product.refusal("train", **flags)
