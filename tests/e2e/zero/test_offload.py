"""State on the host or on disk must train the model that state on the device trains."""

import os
import resource
import signal
import subprocess
from dataclasses import replace

import oracle
import product
import pytest
import torch
from jobs import Background, is_alive, wait_until
from matrix import each_value, most_pairs
from oracle import Recipe
from product import SIXTEEN_BITS, STRESS, TP, offloaded


@pytest.mark.gpu
@most_pairs(
    stage=[1, 2, 3],
    accumulation=[1, 3],
    overflow=[False, True],
    tp=[1, 2],
    resume=[False, True],
    device=["cpu", "nvme"],
)
def test_parity(harness, out, stage, accumulation, overflow, tp, resume, device):
    recipe = Recipe(steps=14, dtype="fp16", loss_scale=0) if overflow else Recipe()
    settings = {TP: tp, "fp16.initial_scale_power": 23} | offloaded(device, device)
    options = {"stage": stage, "nproc": 2 * tp, "grad_accum": accumulation}
    options |= {"recipe": recipe, "settings": settings, "stress_streams": STRESS}
    if resume:  # with overflows all of these steps are skipped, which is saved but is no success
        harness.train(out, max_steps=4, save_steps=4, status=int(overflow), **options)
    if not overflow:
        harness.check(out, resume="auto", **options)
        return

    run = harness.train(out, resume="auto", **options)
    skipped = tuple(line["step"] for line in run.metrics if line["skipped"])
    assert 2 <= len(skipped) <= 9
    exact = harness.reference("llama", replace(Recipe(steps=14), skipped=skipped))
    pytorch = harness.reference("llama", replace(recipe, loss_scale=256, skipped=skipped))
    oracle.assert_as_accurate(oracle.trajectory_of(run), pytorch, exact)


@pytest.mark.gpu
@each_value(
    optimizer=["none", "cpu", "nvme"],
    weights=["none", "cpu", "nvme"],
    ranks=[1, 3],
    wire=["", "fp32"],
)
def test_offload_changes_no_more_than_rounding(harness, tmp_path, optimizer, weights, ranks, wire):
    """Catches a stale update, and a gradient that is cast on its way to the host."""
    settings = {"communication_data_type": wire or None, "data_types.grad_accum_dtype": "fp32"}
    recipe = replace(oracle.FULL_BATCH_BF16, batch=81)  # which divides by 9
    options = {"recipe": recipe, "nproc": ranks, "grad_accum": 3}
    settings |= offloaded(optimizer, weights)
    harness.check_four_models(
        tmp_path, "llama", settings=settings, stress_streams=STRESS, **options
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_block_inputs_can_wait_on_the_host(harness, out, name):
    settings = {"activation_checkpointing.cpu_checkpointing": True}
    harness.check(out, name, nproc=2, grad_accum=3, settings=settings, stress_streams=STRESS)


def test_a_checkpoint_moves_between_placements(harness, out):
    saving = {"save_steps": 100, "resume": "auto", "nproc": 2}
    harness.train(out, max_steps=3, settings=offloaded("nvme", "nvme"), **saving)
    harness.train(out, max_steps=6, stage=1, **saving)
    harness.check(out, stage=2, settings=offloaded("cpu"), **saving)


def test_offloaded_state_leaves_the_device(harness, tmp_path):
    def on_device(label, *places):
        run = harness.train(tmp_path / label, max_steps=1, settings=offloaded(*places))
        return run.column("peak_memory_bytes")[0]

    parameters = sum(p.numel() for p in oracle.load(harness.model()).parameters())
    plain, optimizer, both = on_device("a"), on_device("b", "cpu"), on_device("c", "cpu", "cpu")
    assert plain - optimizer >= 8 * parameters  # the moments, at least
    assert both < optimizer


def test_inference_with_the_weights_on_disk(harness, tmp_path):
    expected = oracle.mean_loss(oracle.load(harness.model()), harness.samples).item()
    section = "zero_optimization.offload_param"
    settings = [f"{section}.device=nvme", f"{section}.nvme_path={tmp_path}"]
    result = product.run_json("eval", set=settings, **harness.flags(nproc=2, dtype="fp32"))
    assert result["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_killed_job_leaves_nothing_on_the_disk(harness, tmp_path, out):
    disk = tmp_path / "fast disk"
    section = "zero_optimization.offload_optimizer"
    settings = [f"{section}.device=nvme", f"{section}.nvme_path={disk}"]
    with Background(out, set=settings, **harness.flags(nproc=2, max_steps=10**6)) as job:
        job.wait_for_step(2)
        ranks = job.ranks()
        files = [os.readlink(f) for f in os.scandir(f"/proc/{ranks[0].pid}/fd")]  # noqa: PTH115
        assert any(file.startswith(str(disk)) for file in files)
        os.killpg(job.process.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, ranks)))
    assert not list(disk.iterdir())


def test_a_disk_without_space_is_found_before_training(harness, out):
    flags = harness.flags(output=out, set="zero_optimization.offload_optimizer.device=nvme")
    done = subprocess.run(
        product.command_line("train", **flags),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
    )
    assert done.returncode == 3
    assert "nvme_path" in product.the_error(done.stderr)
    assert not (out / "metrics.jsonl").exists()


@pytest.mark.gpu
def test_16_bit_state_takes_8_bytes_and_keeps_small_updates(harness, out):
    """At this learning rate, rounding to nearest would leave most weights where they are."""
    recipe = Recipe(steps=30, lr=5e-5, dtype="bf16")
    run = harness.train(out, recipe=recipe, settings=SIXTEEN_BITS)
    exact = harness.reference("llama", replace(recipe, dtype="fp32"))
    parameters = sum(weight.numel() for weight in exact.weights.values())
    assert run.column("peak_memory_bytes")[-1] / parameters == pytest.approx(8, abs=0.2)
    moved = {name: weight - exact.start[name] for name, weight in exact.weights.items()}
    ours = {name: run.weights[name] - exact.start[name].bfloat16() for name in moved}
    along = sum((ours[n] * moved[n]).sum() for n in moved) / sum(
        (m * m).sum() for m in moved.values()
    )
    assert along == pytest.approx(1, abs=0.05)


@product.cpu_only("GPU kernels do not round alike from run to run")
def test_16_bit_state_resumes_to_the_bit_on_another_placement(harness, tmp_path, out):
    """Without clipping, only the rounding's noise could tell the buckets and placements apart."""
    options = {"recipe": Recipe(dtype="bf16", clip=0), "nproc": 2}
    unbroken = harness.train(tmp_path / "unbroken", settings=SIXTEEN_BITS, **options)
    settings = SIXTEEN_BITS | offloaded("nvme") | {"zero_optimization.reduce_bucket_size": 700}
    harness.train(out, settings=settings, stage=2, max_steps=4, save_steps=4, **options)
    resumed = harness.train(out, settings=SIXTEEN_BITS, resume="auto", **options)
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)
