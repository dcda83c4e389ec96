"""By default, a run loses little work to a kill, a stop or a lack of memory."""

import shutil

import gpus
import product
import pytest
import tiny
import torch
from jobs import Background, wait_until
from objectives.test_preference import make_pairs
from product import MIB
from runtime.test_endings import disk_of, model  # noqa: F401


def saved(out):
    return sorted(path.name for path in out.glob("checkpoints/*"))


def test_a_killed_run_has_its_newest_500th_step(harness, tmp_path, out):
    data = product.write_jsonl(tmp_path / "d.jsonl", [{"input_ids": [1, 2, 3]}])
    with Background(out, **harness.flags(data=data, max_steps=10**6, threads=1)) as job:
        job.wait_for_step(1000)
        wait_until(lambda: saved(out) == ["step-1000"])
    run = product.train(out, resume="auto", max_steps=1002)
    assert "step-1000" in run.log and run.column("step") == list(range(1, 1003))
    assert run.weights and not (out / "checkpoints").exists()


@pytest.mark.parametrize("ranks", [1, 2])
def test_automatic_checkpoints_replace_only_each_other(harness, out, ranks):
    flags = harness.flags(nproc=ranks, save_interval="0.001s", resume="auto")
    product.train(out, max_steps=4, save_steps=2, keep_last=2, **flags)
    assert saved(out) == ["step-2", "step-4"]
    product.train(out, max_steps=8, keep_last=1, no_export=True, **flags)
    assert saved(out) == ["step-2", "step-4", "step-7"]
    product.train(out, max_steps=8, **flags)
    assert saved(out) == ["step-2", "step-4"]


@pytest.mark.parametrize(("size", "saves"), [("20m", False), ("40m", False), ("66m", True)])
def test_a_small_disk_does_without_automatic_checkpoints(harness, model, disk_of, size, saves):  # noqa: F811
    flags = harness.flags(model=model, max_steps=4, save_interval="0.001s", dtype="fp32")
    with disk_of(size).start(**flags) as job:
        status, log = job.finish()
    assert status == 0 and log.count("no space for an automatic checkpoint") == (not saves), log
    assert ["save_stall_s" in line for line in product.read_metrics(job.output)[1:]] == [saves] * 3


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stop_ends_a_writes_wait_for_disk_space(harness, model, disk_of, ranks):  # noqa: F811
    """The checkpoint takes 27 MiB, and the weights alone fit."""
    flags = harness.flags(model=model, nproc=ranks, max_steps=9, save_steps=2, no_fit_check=True)
    with disk_of("20m").start(**flags) as job:
        wait_until(lambda: "Make room for a checkpoint" in job.process.stderr.readline())
        job.process.terminate()
        status, log = job.finish()
    assert status == 1 and "only the weights of step 2" in product.the_error(log)
    assert product.read_weights(job.output / "model") and not saved(job.output)


def test_a_stop_ends_the_exports_wait_for_disk_space(harness, model, disk_of):  # noqa: F811
    with disk_of("4m").start(**harness.flags(model=model, max_steps=1, no_fit_check=True)) as job:
        wait_until(lambda: "Make room for the model" in job.process.stderr.readline())
        job.process.terminate()
        assert "stopped on request" in product.the_error(job.finish()[1])


@pytest.mark.parametrize(("ranks", "steps"), [(1, 2), (2, 4)])
def test_a_stop_does_not_wait_for_an_evaluation(harness, tmp_path, out, ranks, steps):
    held_out = product.write_jsonl(tmp_path / "held-out.jsonl", harness.samples * 10)
    flags = harness.flags(eval_data=held_out, eval_steps=2, keep_best=True, max_steps=steps)
    flags |= {"nproc": ranks, "threads": 1, "pass_tokens": 0, "set": "csv_monitor.enabled=true"}
    with Background(out, **flags) as job:
        job.wait_for_step(1)
        job.process.terminate()
        assert "step-2" in product.the_error(job.finish()[1])
    assert "eval_loss" not in product.read_metrics(out)[1]

    run, unbroken = (
        product.train(out, resume="auto", **flags),
        product.train(tmp_path / "u", **flags),
    )
    for name in ("step", "loss", "eval_loss", "best_step"):
        assert [line.get(name) for line in run.metrics] == [m.get(name) for m in unbroken.metrics]
    torch.testing.assert_close(run.weights, unbroken.weights, rtol=0, atol=0)
    for table in ("train_loss", "eval_loss"):
        ours, theirs = (
            next(r.output.glob(f"csv_monitor/*/*_{table}.csv")) for r in (run, unbroken)
        )
        assert ours.read_text() == theirs.read_text()


def test_a_stop_keeps_the_references_scores(harness, tmp_path, out):
    data = product.write_jsonl(tmp_path / "pairs.jsonl", make_pairs(400))
    flags = harness.flags(data=data, objective="dpo", nproc=2, no_shuffle=True, lr=1e-3)

    def scores():
        (file,) = out.glob("checkpoints/reference-*.bin")
        return torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.float64)[::2]

    with Background(out, **flags) as job:
        wait_until(lambda: "scoring the pairs" in job.process.stderr.readline())
        rank = job.ranks()[0]
        begun = rank.cpu_times().user
        wait_until(lambda: rank.cpu_times().user > begun + 0.05)
        job.process.terminate()
        assert "before step 1" in product.the_error(job.finish()[1])
    assert 2 <= scores().isfinite().sum() < 400

    run = product.train(out, max_steps=1, **flags)
    assert "scoring" not in run.log and run.metrics[0]["reward_margin"] == 0
    assert not (out / "checkpoints").exists()


def with_a_long_sample(folder):
    """A model, and data with one long sample, which one rank gets in step 3."""
    tiny.make_model("llama", intermediate_size=8192, max_position_embeddings=8192).save_pretrained(
        folder / "model"
    )
    lengths = [9] * 5 + [8000] + [9] * 2
    data = product.write_jsonl(folder / "d.jsonl", [{"input_ids": [1] * n} for n in lengths])
    return {"model": folder / "model", "data": data, "no_shuffle": True, "seq_len": 8192}


@pytest.mark.parametrize(
    ("device", "stage"),
    [("cpu", 3), ("cpu", 1), pytest.param("gpus", 3, marks=[gpus.needed, pytest.mark.full])],
)
def test_one_of_two_ranks_runs_out_of_memory(tmp_path, out, device, stage):
    flags = with_a_long_sample(tmp_path) | {"stage": stage, "dtype": "fp32", "no_fit_check": True}
    limit = {"prefix": ["prlimit", f"--data={900 * MIB}"], "nproc": 2, "device": "cpu"}
    limit = gpus.flags(2, memory="1500MiB") if device == "gpus" else limit  # NCCL takes half
    log = product.run("train", status=3, output=out, **flags, **limit).stderr
    assert "out of memory" in product.the_error(log) and saved(out) == ["step-2"]
    product.run("consolidate", out, tmp_path / "saved")
    two_steps = product.train(tmp_path / "two", max_steps=2, **flags, **limit)
    torch.testing.assert_close(product.read_weights(tmp_path / "saved"), two_steps.weights)


def test_a_foreign_file_in_a_partial_checkpoint_stays(harness, out):
    product.train(out, **harness.flags(max_steps=2, save_steps=1))
    partial = shutil.move(out / "checkpoints/step-2", out / "checkpoints/step-2.partial")
    shutil.copytree(partial, out / "checkpoints/step-7.partial")
    for name in ("notes.txt", "model/README.md"):
        (partial / name).write_text("mine")
    run = product.train(out, **harness.flags(max_steps=3, save_steps=1, resume="auto"))
    assert saved(out) == ["step-1", "step-2", "step-2.partial.kept", "step-3"]
    left = [file for file in out.glob("checkpoints/*.kept/**/*") if file.is_file()]
    assert [file.read_text() for file in left] == ["mine"] * 2 and "partial.kept" in run.log


def test_keep_last_spares_an_adapters_base(harness, tmp_path, out):
    flags = harness.flags(save_steps=1, keep_last=1, resume="auto")
    product.train(out, max_steps=1, **flags)
    base = out / "checkpoints" / "step-1"
    lora = product.train(tmp_path / "lora", **harness.flags(model=base, lora_rank=2, max_steps=1))
    product.train(out, max_steps=3, **flags)
    assert saved(out) == ["step-1", "step-1.needed", "step-3"]
    product.run("consolidate", lora.output / "adapter", tmp_path / "merged")

    (out / "checkpoints" / "step-1.needed").unlink()
    product.train(out, max_steps=4, **flags)
    assert saved(out) == ["step-4"]
