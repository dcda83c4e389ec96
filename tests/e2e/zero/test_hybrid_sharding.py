"""State may be sharded within groups of ranks, each of which holds a replica."""

import gpus
import product
import pytest
from dummy_weights import write_dummy_model
from matrix import most_pairs
from oracle import Recipe
from product import STRESS, TP, offloaded


@pytest.mark.gpu
@most_pairs(
    stage=[1, 2, 3],
    grid=["1x2x2", "2x1x2", "1x1x3"],
    dtype=["fp32", "bf16"],
    offload=["none", "cpu"],
    accumulation=[1, 3],
)
def test_parity(harness, tmp_path, stage, grid, dtype, offload, accumulation):
    tp, shards, replicas = map(int, grid.split("x"))
    check = harness.check if dtype == "fp32" else harness.check_four_models
    run = check(
        tmp_path / "out" if dtype == "fp32" else tmp_path,
        "llama",
        recipe=Recipe(dtype=dtype),
        stage=stage,
        nproc=tp * shards * replicas,
        shard_size=shards,
        grad_accum=accumulation,
        settings={TP: tp} | offloaded(offload, offload),
        stress_streams=STRESS,
    )
    assert f"stage {stage} in groups of {shards}" in run.log


@gpus.needed
def test_parity_on_gpus(harness, out):
    options = {"shard_size": 2, "grad_accum": 3, **gpus.flags(4)}
    harness.check(out, "llama-64", Recipe(dtype="bf16"), **options)


def test_stage_0_has_no_groups(harness, out):
    run = harness.check(out, stage=0, nproc=4, shard_size=2)
    assert "no effect at stage 0" in run.log and "groups of" not in run.log
    flags = harness.flags(gpu="h100", nproc=2, nnodes=2, set="zero_optimization.stage=0")
    grouped, plain = (product.run_json("plan", shard_size=size, **flags) for size in (2, None))
    assert grouped["step"] == plain["step"]


def test_checkpoints_move_to_and_from_hybrid_sharding(harness, out):
    saving = {"save_steps": 100, "resume": "auto"}
    harness.train(out, max_steps=2, nproc=3, **saving)
    harness.train(out, max_steps=4, nproc=4, shard_size=2, **saving)
    harness.train(out, max_steps=6, nproc=4, shard_size=1, settings={TP: 2}, **saving)
    harness.check(out, stage=1, nproc=2, **saving)


def test_deepspeeds_key(harness, out):
    def weights(size, ranks):
        settings = [f"zero_optimization.mics_shard_size={size}"]
        plan = product.run_json("plan", **harness.flags(device="cpu", nproc=ranks, set=settings))
        return plan["rank"]["device"]["weights"]

    assert weights(2, 4) == weights(-1, 2) == weights(8, 2) > weights(-1, 4)
    error = product.refusal("train", **harness.flags(output=out, nproc=4, shard_size=3))
    assert "--shard-size" in error and "divide the 4 data-parallel ranks" in error


def test_a_plan_suggests_larger_groups_before_any_offload(tmp_path):
    flags = {"model": write_dummy_model(tmp_path, "8b"), "seq_len": 2048, "dtype": "bf16"}
    flags |= {"nnodes": 4, "nproc": 8, "gpu": "a100", "gpu_memory": "40GiB", "shard_size": 2}
    plan = product.run_json("plan", status=3, **flags)
    first = plan["suggestions"][0]
    within_hosts = product.run_json("plan", **flags | {"shard_size": 8})["step"]["seconds"]
    assert first["step_seconds"] <= within_hosts and "offload" not in first["flags"]
