"""--optimizer-bits 8 follows fp32 as closely as bitsandbytes does, on every layout."""

import functools
from dataclasses import replace

import bitsandbytes
import gpus
import oracle
import product
import pytest
import torch
from checkpoint.test_resumed_settings import as_if_killed_after
from dummy_weights import write_dummy_model
from matrix import each_value, most_pairs
from oracle import Recipe
from product import TP, offloaded

RECIPE = Recipe(steps=12, lr=1e-3)


def distance(trajectory, exact):
    """Between the final weights, as a share of how far the exact ones have moved."""
    names = exact.weights
    error = sum((trajectory.weights[n] - exact.weights[n]).square().sum() for n in names)
    moved = sum((exact.start[n] - exact.weights[n]).square().sum() for n in names)
    return (error / moved).sqrt().item()


@pytest.fixture(scope="module")
def distance_of_bitsandbytes(harness):
    model = oracle.load(harness.model())
    # bitsandbytes would compile its functions again for every shape.
    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance("force_eager"):
        in_8_bits = functools.partial(bitsandbytes.optim.AdamW8bit, min_8bit_size=0)
        patch.setattr(torch.optim, "AdamW", in_8_bits)
        theirs = oracle.train(model, harness.samples, RECIPE)
    return distance(theirs, harness.reference("llama", RECIPE))


def layout(stage=3, ranks=1, tp=1, offload=None, device="cpu"):
    settings = {TP: tp} | (offloaded(offload) if offload else {})
    machine = gpus.flags(ranks * tp) if device == "gpus" else {"nproc": ranks * tp}
    return {"stage": stage, "settings": settings, **machine}


@most_pairs(
    stage=[0, 2, 3],
    ranks=[1, 3],
    tp=[1, 2],
    offload=[None, "cpu", "nvme"],
    device=["cpu", "gpus"],
    cover_only=True,
)
def test_it_is_as_near_to_fp32_as_bitsandbytes(
    harness, out, distance_of_bitsandbytes, stage, ranks, tp, offload, device
):
    options = layout(stage, ranks, tp, offload, device)
    run = harness.train(out, recipe=RECIPE, optimizer_bits=8, **options)
    ours = distance(oracle.trajectory_of(run), harness.reference("llama", RECIPE))
    assert 1e-3 < ours <= distance_of_bitsandbytes


@each_value(stage=[0, 3], offload=[None, "nvme"], dtype=["fp32", "bf16"])
def test_a_resume_goes_on_to_the_bit(harness, tmp_path, stage, offload, dtype):
    options = layout(stage, 2, offload=offload) | {"save_steps": 2}
    options["settings"] |= {"bf16.bf16_master_weights_and_grads": dtype == "bf16"}
    recipe = replace(RECIPE, steps=4, dtype=dtype, optimizer="adamw_8bit")
    unbroken = harness.train(tmp_path / "unbroken", recipe=recipe, **options)
    out = as_if_killed_after(2, unbroken, tmp_path / "resumed")
    resumed = harness.train(out, recipe=recipe, resume="auto", **options)
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)


@pytest.mark.parametrize(("before", "after"), [(8, 32), (32, 8)])
def test_a_checkpoint_moves_between_8_and_32_bits(
    harness, tmp_path, distance_of_bitsandbytes, before, after
):
    flags = {"recipe": RECIPE, "save_steps": 6}
    first = harness.train(tmp_path / "first", optimizer_bits=before, **flags, **layout(1, 3))
    out = as_if_killed_after(6, first, tmp_path / "moved")
    run = harness.train(out, resume="auto", optimizer_bits=after, **flags, **layout(3, 1, tp=2))
    ours = distance(oracle.trajectory_of(run), harness.reference("llama", RECIPE))
    assert 1e-3 < ours <= distance_of_bitsandbytes


def test_the_state_is_about_half_under_each_name(tmp_path):
    model = write_dummy_model(tmp_path, "1.5b")

    def state(**flags):
        plan = product.run_json("plan", model=model, dtype="bf16", gpu_memory="80GiB", **flags)
        return plan["rank"]["device"]["optimizer"]

    halved = state(optimizer_bits=8)
    assert 0.5 < halved / state() < 0.53
    for name in ["adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"]:
        assert state(set=f"optimizer.type={name}") == halved
    assert state(set="optimizer.type=adamw_8bit", optimizer_bits=32) == state()


def test_plan_suggests_it_where_16_bits_are_too_many(tmp_path):
    flags = {"model": write_dummy_model(tmp_path, "qwen3-8b"), "dtype": "bf16", "seq_len": 512}
    done = product.run("plan", gpu_memory="60GiB", status=3, **flags)
    assert "--optimizer-bits 8" in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"optimizer_bits": 16}, "bf16.bf16_optimizer_states"),
        ({"optimizer_bits": 8, "set": "optimizer.type=SGD"}, "has no moments"),
        ({"optimizer_bits": 8, "set": "bf16.bf16_optimizer_states=true"}, "to be in 8 bits"),
    ],
)
def test_what_cannot_be_honoured_is_refused(harness, flags, cause):
    assert cause in product.refusal("plan", model=harness.model(), dtype="bf16", **flags)
