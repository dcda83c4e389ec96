"""A checkpoint resumes on any layout, and nothing that happens to a run loses one."""

import json
import os
import random
import resource
import shutil
import signal
import time

import oracle
import product
import pytest
import torch
from jobs import Background, is_alive, wait_until
from product import TP

SCHEDULE = {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 3, "total_num_steps": 12}}


def steps_in(output):
    return sorted(int(p.name[5:]) for p in output.glob("checkpoints/step-*") if not p.suffix)


def without_times(metrics):
    return [
        {k: v for k, v in line.items() if not k.endswith(("_s", "_reserved_bytes"))}
        for line in metrics
    ]


def assert_identical(run, unbroken):
    assert without_times(run.metrics) == without_times(unbroken.metrics)
    torch.testing.assert_close(run.weights, unbroken.weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "stage", "tp", "stress"), [("bf16", 3, 2, 1), ("fp16", 1, 1, None), ("fp32", 0, 1, 2)]
)
def test_resuming_mid_epoch_is_bit_identical(harness, tmp_path, dtype, stage, tp, stress):
    settings = {TP: tp, "scheduler": SCHEDULE}
    # The scale is still falling at the save, and doubles after it.
    settings |= {"fp16.initial_scale_power": 21, "fp16.loss_scale_window": 3}
    options = {"stage": stage, "nproc": 2 * tp, "no_shuffle": False, "settings": settings}
    options |= {"recipe": oracle.Recipe(steps=12, batch=12, dtype=dtype, loss_scale=0)}
    unbroken = harness.train(tmp_path / "unbroken", seed=5, **options)

    out = tmp_path / "broken"
    harness.train(out, seed=5, save_steps=3, max_steps=5, stress_streams=stress, **options)
    shutil.rmtree(out / "checkpoints" / "step-5")  # so the metrics run ahead, as after a crash
    assert_identical(harness.train(out, resume="auto", **options), unbroken)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_run_moves_between_grids(harness, out, name):
    saving = {"save_steps": 1, "keep_last": 2, "resume": "auto"}
    harness.train(out, name, stage=3, nproc=4, settings={TP: 2}, max_steps=2, **saving)
    harness.train(out, name, stage=2, nproc=3, max_steps=5, **saving)
    harness.train(out, name, stage=1, nproc=4, settings={TP: 4}, max_steps=7, **saving)
    harness.check(out, name, stage=0, nproc=1, **saving)
    assert steps_in(out) == [9, 10]


def test_a_resumed_run_may_change_its_batch_size(harness, out):
    product.train(out, **harness.flags(micro_batch=10, max_steps=3, save_steps=3))
    run = product.train(out, **harness.flags(micro_batch=20, epochs=1, resume="auto"))
    assert run.column("samples") == [10, 10, 10, 20, 20, 4]


@pytest.fixture(scope="module")
def saved(harness, tmp_path_factory):
    """A finished run with checkpoints at steps 2 and 4."""
    flags = harness.flags(max_steps=4, save_steps=2, nproc=2, lr=1e-3)
    return product.train(tmp_path_factory.mktemp("saved") / "out", **flags)


@pytest.fixture
def copy(saved, out):
    return shutil.copytree(saved.output, out)


def truncate(file):
    file.write_bytes(file.read_bytes()[:-4])


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-len(data) // 4] ^= 1
    file.write_bytes(data)


def take_from_another_save(file):
    shutil.copy(file.parents[1] / "step-2" / file.name, file)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.safetensors", truncate),
        ("*.safetensors", os.remove),
        ("*.safetensors", flip_a_bit),
        ("*.safetensors", take_from_another_save),
        ("manifest.json", flip_a_bit),
        ("manifest.json", os.remove),
        ("**/tokenizer.json", flip_a_bit),
    ],
)
def test_damage_is_named_and_auto_falls_back(harness, saved, copy, pattern, damage):
    newest = copy / "checkpoints" / "step-4"
    file = sorted(newest.glob(pattern))[-1]
    damage(file)
    flags = harness.flags(max_steps=4, save_steps=2, nproc=2, lr=1e-3)
    assert str(file) in product.refusal("inspect", newest, verify=True)
    assert str(file) in product.refusal("train", output=copy, resume=newest, **flags)

    run = product.train(copy, resume="auto", **flags)
    assert f"warning: {file}" in run.log
    assert_identical(run, saved)
    assert product.run_json("inspect", newest, verify=True)["step"] == 4


def test_auto_does_not_start_afresh_over_damaged_checkpoints(harness, copy):
    for manifest in copy.glob("checkpoints/*/manifest.json"):
        truncate(manifest)
    error = product.refusal("train", **harness.flags(output=copy, resume="auto"))
    assert "No intact checkpoint" in error


def test_going_back_to_an_older_checkpoint_keeps_the_newer_aside(harness, copy):
    newer = (copy / "checkpoints/step-4/manifest.json").read_bytes()
    flags = harness.flags(max_steps=3, save_steps=1, keep_last=1)
    run = product.train(copy, resume=copy / "checkpoints" / "step-2", **flags)
    assert run.column("step") == [1, 2, 3]
    assert steps_in(copy) == [3]
    assert newer in [file.read_bytes() for file in copy.glob("checkpoints/*/manifest.json")]


def test_resuming_into_another_runs_folder_does_not_adopt_its_past(harness, saved, copy):
    flags = harness.flags(max_steps=3, resume=saved.output / "checkpoints" / "step-2")
    assert "--overwrite" in product.refusal("train", output=copy, **flags)
    assert product.train(copy, overwrite=True, **flags).column("step") == [3]
    assert steps_in(copy) == []


def test_resuming_with_another_model_says_so(harness, copy):
    flags = {"output": copy, "resume": "auto", "max_steps": 5}
    for name in ("gpt2", "llama3-rope"):
        assert "another model" in product.refusal("train", **harness.flags(name, **flags))


def test_resuming_with_changed_data_says_so(harness, copy, tmp_path):
    edited = [{"input_ids": [9, 9]}, *harness.samples[1:]]
    data = product.write_jsonl(tmp_path / "edited.jsonl", edited)
    flags = harness.flags(resume="auto", max_steps=5, no_shuffle=False)
    for change in ({"data": data}, {"seq_len": 8}, {"seed": 1}, {"no_shuffle": True}):
        error = product.refusal("train", output=copy, **flags | change)
        assert "has changed" in error
        assert "--restart-data" in error and "--continue-data" in error
    run = product.train(copy, restart_data=True, **flags | {"data": data, "no_shuffle": True})
    assert run.column("tokens")[-1] == sum(len(sample["input_ids"]) for sample in edited[:2])


@pytest.mark.parametrize(
    ("ranks", "number", "to_group"),
    [(1, signal.SIGINT, False), (2, signal.SIGTERM, False), (2, signal.SIGINT, True)],
)
def test_a_signal_saves_at_the_next_step(harness, out, ranks, number, to_group):
    flags = harness.flags(nproc=ranks)
    with Background(out, max_steps=10**6, **flags) as job:
        job.wait_for_step(2)
        (os.killpg if to_group else os.kill)(job.process.pid, number)
        status, stderr = job.finish()
    assert status == 1
    assert "--resume auto" in product.the_error(stderr)
    assert stderr.count("ending this step and saving") == 1
    last = job.steps_logged()
    assert steps_in(out) == [last]
    run = product.train(out, resume="auto", max_steps=last + 1, **flags)
    assert f"step-{last}" in run.log


def test_a_write_error_on_one_rank_stops_all_and_loses_nothing(harness, out):
    flags = harness.flags(nproc=3, max_steps=10**6, save_steps=1, keep_last=1)
    with Background(out, **flags) as job:
        job.wait_for_step(3)
        resource.prlimit(job.ranks()[1].pid, resource.RLIMIT_FSIZE, (1000, 1000))
        status, stderr = job.finish()
    assert status == 1
    assert all(w in product.the_error(stderr) for w in ("rank 1", "File too large", str(out)))
    assert product.run_json("inspect", out, verify=True)["step"] >= 1


@pytest.mark.parametrize("kills", [8, pytest.param(100, marks=pytest.mark.full)])
def test_kills_at_random_moments(harness, tmp_path, out, kills):
    rng = random.Random(kills)
    flags = harness.flags(nproc=2, lr=1e-3, micro_batch=2)
    saving = {"save_steps": 1, "keep_last": 1, "resume": "auto"}
    for _ in range(kills):
        newest = max(steps_in(out), default=0)
        with Background(out, max_steps=10**6, **flags, **saving) as job:
            if rng.random() < 0.8:
                job.wait_for_step(max(job.steps_logged(), newest + 1) + 1)
                time.sleep(rng.uniform(0, 0.05))
            else:
                time.sleep(rng.uniform(0, 2))  # perhaps while it starts up
            ranks = job.children()
            os.killpg(job.process.pid, signal.SIGKILL)
            stderr = job.finish()[1]
            wait_until(lambda ranks=ranks: not any(map(is_alive, ranks)))
        assert "warning" not in stderr
        assert "error" not in stderr
        assert max(steps_in(out), default=0) >= newest

    steps = max(steps_in(out)) + 1
    assert steps > kills / 2
    unbroken = product.train(tmp_path / "unbroken", max_steps=steps, **flags)
    assert_identical(product.train(out, max_steps=steps, **flags, **saving), unbroken)


def test_consolidation_equals_the_export_and_never_reads_the_moments(harness, tmp_path, out):
    run = harness.train(out, "gpt2", nproc=4, settings={TP: 2}, max_steps=2, save_steps=2)
    moments = list(out.glob("checkpoints/*/*moment*"))
    assert moments
    for file in moments:
        file.unlink()
    merged = tmp_path / "merged"
    product.run("consolidate", out / "checkpoints" / "step-2", merged, max_shard_size="30KB")
    assert len(list(merged.glob("*.safetensors"))) > 2
    loaded = dict(oracle.load(merged).named_parameters())
    torch.testing.assert_close(loaded, run.weights, rtol=0, atol=0)

    assert "--overwrite" in product.refusal("consolidate", out, merged)
    assert "not part of a model" in product.refusal("consolidate", out, out, overwrite=True)
    product.run("consolidate", out, merged, dtype="bf16", overwrite=True)
    for name, rounded in product.read_weights(merged).items():  # to either neighbour
        below = run.weights[name].view(torch.int32) >> 16
        assert set((rounded.view(torch.int16) - below).unique().tolist()) <= {0, 1}, name


def test_consolidation_refuses_damaged_weights(copy, tmp_path):
    file = sorted(copy.glob("checkpoints/step-4/weights*"))[0]
    flip_a_bit(file)
    assert str(file) in product.refusal("consolidate", copy, tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


def test_a_checkpoint_can_be_evaluated_directly(harness, saved):
    exported, checkpoint = (
        product.run_json("eval", model=saved.output / part, data=harness.data, nproc=3)["loss"]
        for part in ("model", "checkpoints/step-4")
    )
    assert checkpoint == exported


def test_format_version_1_resumes_as_the_oracle_trains(harness, out):
    fixtures = product.ROOT / "tests" / "fixtures"
    inputs = fixtures / "checkpoint-v1-inputs"
    assert product.run_json("inspect", fixtures / "checkpoint-v1", verify=True)["version"] == 1
    recipe = oracle.Recipe(batch=2)
    flags = {"model": inputs, "data": inputs / "data.jsonl", "resume": fixtures / "checkpoint-v1"}
    run = harness.train(out, recipe=recipe, nproc=2, **flags)
    assert "warning" not in run.log

    samples = [json.loads(line) for line in flags["data"].read_text().splitlines()]
    expected = oracle.train(oracle.load(inputs), samples, recipe)
    del expected.losses[:2], expected.norms[:2]
    oracle.assert_matches(oracle.trajectory_of(run), expected)
