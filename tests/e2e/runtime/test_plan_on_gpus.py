"""At real sizes, a run fits the GPU that its plan asks for, and not one a fifth smaller."""

import random

import gpus
import product
import pytest
from dummy_weights import write_dummy_model
from product import MIB, TP, offloaded

pytestmark = [gpus.needed, pytest.mark.xdist_group("large")]


STAGE = "zero_optimization.stage"
FROM_HOST = {"activation_checkpointing.cpu_checkpointing": True}
LORA = {"lora_rank": 16, "recompute": True}

# The model, the capability, the ranks, a rank's samples and their length, config keys and flags.
MIXES = [
    ("0.5b", 75, 1, 1, 8192, {STAGE: 3}, LORA | {"packing": True}),
    ("0.5b", 90, 1, 4, 2048, {STAGE: 0}, {}),
    ("0.5b", 75, 2, 2, 2048, {STAGE: 2} | offloaded("cpu"), {"packing": True}),
    ("0.5b", 90, 1, 4, 4096, {STAGE: 3} | offloaded("cpu", "cpu"), {"recompute": True}),
    ("1b", 75, 2, 2, 4096, {STAGE: 3}, {"packing": True, "recompute": True}),
    ("1b", 90, 2, 4, 2048, {STAGE: 1, TP: 2}, {"recompute_level": "elementwise"}),
    ("1.5b", 90, 1, 2, 4096, {STAGE: 3}, LORA | {"quantize_base": "nf4", "packing": True}),
    ("2b-softcap", 90, 1, 1, 8192, {STAGE: 3}, LORA),
    ("3b", 90, 4, 2, 2048, {STAGE: 3}, {"grad_accum": 2, "pass_tokens": 0, "packing": True}),
    ("7b-window", 75, 1, 1, 16384, {STAGE: 3} | offloaded("none", "cpu"), LORA),
    ("8b", 90, 2, 1, 8192, {STAGE: 3} | FROM_HOST, {"lora_rank": 16, "packing": True}),
    ("8b-short", 75, 2, 1, 4096, {STAGE: 2}, {"packing": True}),
    ("a3b-short", 90, 2, 2, 4096, {STAGE: 3}, {"packing": True}),
    ("a3b-short", 90, 1, 4, 4096, {STAGE: 3}, LORA | {"quantize_base": "nf4"}),
    ("hybrid-short", 90, 2, 2, 4096, {STAGE: 3}, {"packing": True}),
    ("hybrid-short", 90, 1, 1, 20480, {STAGE: 3}, LORA),
    ("1.5b", 90, 1, 4, 2048, {STAGE: 3}, {"fp8": True}),
    ("8b-short", 89, 2, 2, 4096, {STAGE: 3}, LORA | {"fp8": True}),
]
# The mixes that run without --full: a dense, an MoE and a hybrid model.
QUICK = {0, 12, 14}


def lengths_of(samples, length, skewed):
    """If `skewed`, each packed row gets one long sample and hundreds of short ones."""
    if not skewed:
        return [length] * samples
    rng = random.Random(0)
    lengths = []
    for _ in range(samples):
        short = [rng.randint(4, 28) for _ in range(length // 40)]
        lengths += [length - sum(short), *short]
    return lengths


@pytest.mark.parametrize(
    ("name", "capability", "ranks", "samples", "length", "settings", "flags"),
    [
        pytest.param(*mix, id=f"{i}-{mix[0]}-{mix[1]}", marks=[pytest.mark.full] * (i not in QUICK))
        for i, mix in enumerate(MIXES)
    ],
)
def test_the_plan_is_enough_and_not_far_too_much(
    tmp_path, name, capability, ranks, samples, length, settings, flags
):
    lengths = lengths_of(2 * samples * ranks, length, flags.get("packing"))
    flags = flags | {
        "model": write_dummy_model(tmp_path / "model", name),
        "data": product.write_jsonl(
            tmp_path / "data.jsonl", [{"input_ids": [7] * n} for n in lengths]
        ),
        "dtype": "bf16" if capability >= 80 else "fp16",
        "set": product.assignments(settings),
        "seq_len": length,
        "micro_batch": samples,
        "max_steps": 2,
        "no_export": True,
        "head_rows": 512,  # by default it grows with the free memory, which differs here
    }
    plan = product.run_json("plan", gpu_memory="80GiB", nproc=ranks, **flags)
    planned = plan["device_bytes"] - plan["context_bytes"]

    def train(memory, status):
        report = tmp_path / "report.json"
        machine = gpus.flags(
            ranks, capability=capability, memory=memory, values=False, report=report
        )
        output = tmp_path / str(status)
        done = product.run(
            "train", output=output, no_fit_check=True, status=status, **flags, **machine
        )
        return done.stderr, max(gpu["peak_bytes"] for gpu in gpus.counts(report))

    _, peak = train(planned, status=0)
    print(f"planned {planned / MIB:.0f} MiB, took {peak / MIB:.0f}: {planned / peak:.3f}")
    log, _ = train(planned * 4 // 5, status=3)
    assert "out of" in product.the_error(log)


def test_the_plan_is_enough_for_the_heads_largest_chunks(tmp_path, out):
    flags = {"model": write_dummy_model(tmp_path / "model", "1.5b"), "seq_len": 4096, **LORA}
    flags |= {"data": product.write_jsonl(tmp_path / "data.jsonl", [{"input_ids": [7] * 4096}] * 6)}
    flags |= {"dtype": "bf16", "micro_batch": 2, "head_rows": 4096, "attention": "flash"}
    plan = product.run_json("plan", gpu_memory="80GiB", **flags)
    machine = gpus.flags(memory=plan["device_bytes"] - plan["context_bytes"], values=False)
    log = product.train(out, gpu_memory="80GiB", no_export=True, **flags, **machine).log
    assert plan["head_rows"] == 4096 and "not enough memory" not in log
