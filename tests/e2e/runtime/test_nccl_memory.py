"""NCCL's buffers are measured where the run is, and estimated for another machine."""

import gpus
import product
import pytest
from dummy_weights import write_dummy_model
from product import MIB

pytestmark = gpus.needed

RANKS = 4
IDLE_CONTEXT = 512 * MIB  # of the plan's allowance, which a simulated GPU does not take


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nccl")
    data = product.write_jsonl(folder / "data.jsonl", [{"input_ids": [7] * 200}] * RANKS)
    flags = {"model": write_dummy_model(folder / "model", "odd-vocabulary"), "data": data}
    return flags | {"seq_len": 200, "micro_batch": 1, "dtype": "bf16", "no_export": True}


def test_a_run_is_judged_by_what_nccl_has_really_taken(flags, tmp_path):
    plan = product.run_json("plan", gpu_memory="80GiB", nproc=RANKS, **flags)

    def train(name, missing, status, **options):
        memory = plan["device_bytes"] - IDLE_CONTEXT - missing
        machine = gpus.flags(RANKS, capability=90, memory=memory, values=False)
        return product.run(
            "train", output=tmp_path / name, status=status, **flags, **machine, **options
        )

    train("enough", 0, status=0)
    assert "--no-fit-check tries anyway" in train("short", 200 * MIB, status=3).stderr
    train("few-channels", 600 * MIB, status=0, env={"NCCL_MAX_NCHANNELS": "2"})


def test_a_refusal_gives_the_gpus_real_size(flags, out):
    machine = gpus.flags(RANKS, capability=89, memory="1536MiB", values=False)
    assert "and has 2.0 GiB" in product.refusal(
        "train", output=out, status=3, **flags, **machine
    )  # with the context


def test_a_gpu_without_room_for_nccl_is_out_of_memory(flags, out):
    machine = gpus.flags(2, memory="400MiB", values=False)
    assert "out of memory for NCCL" in product.refusal(
        "train", output=out, status=3, **flags, **machine
    )


def test_the_estimate_follows_the_mesh(flags):
    def estimate(**options):
        return product.run_json("plan", gpu_memory="80GiB", **flags, **options)["nccl_bytes"]

    assert estimate(nproc=1) == 0
    assert 0 < estimate(nproc=2) < estimate(nproc=8) < estimate(nproc=8, set=f"{product.TP}=2")
