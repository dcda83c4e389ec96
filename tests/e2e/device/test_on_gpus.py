"""The CUDA path, on simulated GPUs of each generation. `scripts/test --full` also runs every test
that is marked `gpu` on them."""

import os
import sys

import gpus
import oracle
import product
import pytest
import torch
from matrix import each_value, most_pairs
from models.test_lora import pefts, without_compilation  # noqa: F401
from oracle import Recipe
from product import TP, offloaded

pytestmark = [gpus.needed, pytest.mark.filterwarnings("ignore::UserWarning")]


def attention_on(capability, dtype):
    kernel = "flash" if capability >= 80 and dtype != "fp32" else "memory-efficient"
    return f"attention uses the {kernel} kernel"


def recipe_on(capability, dtype):
    """Compute capability 7.5 has no bf16, so it gets fp16."""
    dtype = "fp16" if (capability, dtype) == (75, "bf16") else dtype
    return Recipe(dtype=dtype, loss_scale=256 if dtype == "fp16" else 1)


@most_pairs(
    capability=[75, 80, 86, 90, 120],
    stage=[0, 1, 2, 3],
    dtype=["fp32", "bf16", "fp16"],
    offload=["none", "cpu", "nvme"],
    grid=["1x1", "1x2", "2x1"],
    resume=[False, True],
    cover_only=True,
)
def test_parity(harness, out, capability, stage, dtype, offload, grid, resume):
    tp, dp = map(int, grid.split("x"))
    recipe = recipe_on(capability, dtype)
    options = {"name": "llama-64", "recipe": recipe, "stage": stage, "grad_accum": 2}
    options |= {"settings": {TP: tp} | offloaded(offload, offload)}
    options |= gpus.flags(tp * dp, capability=capability)
    if resume:
        harness.train(out, max_steps=4, save_steps=4, **options)
    run = harness.check(out, resume="auto", **options)
    assert attention_on(capability, dtype) in run.log


@most_pairs(
    base=["plain", "nf4"],
    stage=[1, 3],
    offload=["none", "cpu"],
    grid=["1x2", "2x1"],
    capability=[75, 90],
    cover_only=True,
)
def test_lora(harness, pefts, out, base, stage, offload, grid, capability):  # noqa: F811
    adapter, expected = pefts("llama", base == "nf4")
    options = {"stage": stage, "adapter": adapter, "quantize_base": base == "nf4" and base}
    options |= {"settings": {TP: int(grid[0])} | offloaded(offload, offload)}
    run = harness.train(out, **options, **gpus.flags(2, capability=capability))
    oracle.assert_matches(oracle.trajectory_of(run), expected)


def test_four_gpus_with_block_inputs_on_the_host(harness, tmp_path, out):
    settings = {TP: 2, "activation_checkpointing.cpu_checkpointing": True}
    machine = gpus.flags(4, report=tmp_path / "report.json")
    run = harness.check(out, "llama-128", Recipe(dtype="bf16"), settings=settings, **machine)
    assert "warning" not in run.log
    for gpu in gpus.counts(tmp_path / "report.json"):
        assert gpu["collective_bytes"] > 0 and gpu["gemms"] > 0 and gpu["races"] == 0


@pytest.mark.parametrize("from_host", [False, True])
def test_a_step_has_one_wait_and_no_pageable_copy(harness, tmp_path, from_host):
    def counts(steps):
        options = {"settings": {"activation_checkpointing.cpu_checkpointing": from_host}}
        options |= gpus.flags(values=False, report=tmp_path / "report.json")
        options |= {"max_steps": steps, "grad_accum": 2, "no_export": True}
        harness.train(tmp_path / str(steps), "llama-64", Recipe(dtype="bf16"), **options)
        return gpus.counts(tmp_path / "report.json")[0]

    few, more = counts(3), counts(19)
    assert more["pageable_copies"] == few["pageable_copies"]
    # The first steps are timed, and that sets the clock once a second.
    assert more["host_waits"] - few["host_waits"] == pytest.approx(16, abs=4)


@pytest.mark.parametrize(
    ("name", "capability", "attention"),
    [
        # Without --full, test_published_sizes.py has flash with a window, and soft-capping.
        pytest.param("mistral", 90, "the flash kernel", marks=pytest.mark.full),
        (
            "mistral",
            75,
            "the memory-efficient kernel, and blockwise matmuls past the sliding window",
        ),
        pytest.param(
            "gemma2",
            80,
            "blockwise matmuls, since no library's kernel supports soft-capping",
            marks=pytest.mark.full,
        ),
        ("gpt2", 86, "the flash kernel"),
    ],
)
def test_sliding_windows_soft_capping_and_odd_heads(harness, tmp_path, name, capability, attention):
    recipe = recipe_on(capability, "fp16")
    run = harness.check_four_models(tmp_path, name, recipe, **gpus.flags(capability=capability))
    assert f"attention uses {attention}\n" in run.log


@each_value(name=["llama-128", "mistral"], capability=[90, 75])
def test_generation_takes_the_checked_kernel(harness, name, capability):
    """On capability 9.0, LibTorch would take cuDNN, which nothing has checked at these shapes."""
    flags = {"model": harness.model(name), "prompt": "Low water", "max_new_tokens": 12}
    ours = product.run_json("generate", dtype="fp16", **flags, **gpus.flags(capability=capability))
    ids = torch.tensor([ours["prompt_token_ids"] + ours["token_ids"]])
    logits = oracle.load(harness.model(name))(ids).logits[0, len(ours["prompt_token_ids"]) - 1 : -1]
    chosen = logits.gather(1, torch.tensor(ours["token_ids"])[:, None])[:, 0]
    assert (logits.amax(1) - chosen).max() < 0.01  # fp16 may take the other of a near tie


@pytest.mark.parametrize(
    ("capability", "found"),
    [
        (75, "the memory-efficient kernel in fp16, the memory-efficient kernel in fp32"),
        (90, "the flash kernel in bf16, the flash kernel in fp16, the memory-efficient kernel in"),
    ],
)
def test_doctor(capability, found):
    rows = product.run_json("doctor", prefix=gpus.prefix(2, capability))
    checks = {row["check"]: row for row in rows}
    assert checks["GPU attention"]["found"].startswith(found)
    assert {checks[name]["status"] for name in ("GPU kernels", "GPU attention", "NCCL")} == {"ok"}


@pytest.mark.parametrize("fault", ["refuses", "is wrong"])
def test_a_fallback_that_the_gpu_does_not_explain_is_a_warning(harness, out, fault):
    """The kernel is broken only on rank 1, which does not write the log."""
    env = {"BROKEN_FLASH": fault, "LD_PRELOAD": str(product.BIN / "libbroken_attention.so")}
    run = harness.check(out, recipe=Recipe(dtype="bf16"), env=env, **gpus.flags(2))
    cause = "no kernel image" if fault == "refuses" else "wrong answers"
    (warning,) = (line for line in run.log.splitlines() if line.startswith("warning"))
    assert "cannot use the flash kernel in bf16" in warning and cause in warning


def test_running_out_of_memory_in_the_trial_is_no_fallback(harness, out):
    env = {"BROKEN_FLASH": "runs out", "LD_PRELOAD": str(product.BIN / "libbroken_attention.so")}
    flags = harness.flags(output=out, dtype="bf16", env=env, **gpus.flags(2))
    assert "out of memory" in product.refusal("train", status=3, **flags)


def gpu_tests(*arguments, count):
    """Runs other tests as they would run on a machine with such GPUs."""
    line = ["env", "ZEROTRAIN_TEST_DEVICE=cuda"]
    line += [sys.executable, "-m", "pytest", "-m", "gpu", "--rootdir", product.ROOT, *arguments]
    summary = gpus.run(*line, gpus=count).stdout.splitlines()[-1]
    assert " passed" in summary and "skipped" not in summary


def test_the_examples_and_a_killed_peer():
    here = product.ROOT / "tests" / "e2e"
    gpu_tests(here / "api/test_examples.py", here / "runtime/test_failures.py", count=4)


def test_a_rank_ends_though_nccls_abort_hangs(harness, tmp_path, out):
    script = """
import sys, product
from pathlib import Path
from jobs import unlaunched_ranks
model, data, out = sys.argv[1:]
flags = {"model": model, "data": data, "max_steps": 10**6, "device": "cuda"}
hanging = ["sh", "-c", f'LD_PRELOAD={product.BIN}/libhanging_abort.so:$LD_PRELOAD exec "$@"', "-"]
with unlaunched_ranks(2, Path(out), prefix=hanging, **flags) as (survivor, victim):
    survivor.wait_for_step(2)
    victim.process.kill()
    status, log = survivor.finish()
assert status == 1 and "rank 1" in product.the_error(log), log"""
    path = f"PYTHONPATH={os.pathsep.join(sys.path)}"
    gpus.run("env", path, sys.executable, "-c", script, harness.model(), harness.data, out, gpus=2)
