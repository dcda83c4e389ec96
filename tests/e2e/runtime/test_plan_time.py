"""`plan` estimates a step's time as the simulator's clock does, and finds the fastest layout."""

import json
import shlex

import gpus
import product
import pytest
from dummy_weights import write_dummy_model
from product import SP, TP, expert_parallel, offloaded

LORA = {"lora_rank": 16, "recompute": True}
QLORA = LORA | {"quantize_base": "nf4"}

# The model, the GPU, the ranks, the length, a rank's micro-batch and accumulation, config keys and
# flags. The models have at most four layers.
MIXES = [
    ("1.5b", "h100", 1, 1024, 8, 4, {}, {}),
    ("8b", "h100", 2, 4096, 2, 2, {}, {"recompute": True}),
    ("8b", "a100", 4, 2048, 2, 1, {}, {"stage": 1}),
    ("8b", "l40s", 4, 2048, 1, 2, {}, QLORA),
    ("8b", "rtx4090", 1, 2048, 1, 2, {}, QLORA),
    ("8b", "h100", 4, 4096, 2, 1, {TP: 2}, {"stage": 2}),
    ("8b", "h100", 4, 32768, 1, 1, {SP: 4}, {"recompute": True}),
    ("8b", "l40s", 2, 2048, 2, 1, offloaded("none", "cpu"), LORA),
    ("qwen3-8b", "h100", 1, 2048, 4, 2, {}, {"fp8": True}),
    ("0.5b", "t4", 2, 512, 2, 2, {}, {"stage": 2, "dtype": "fp16"}),
    ("a3b", "h100", 4, 4096, 2, 2, {}, {"recompute": True}),
    ("a3b", "l40s", 4, 4096, 1, 1, expert_parallel(4), LORA),
    ("a3b", "rtx4090", 1, 2048, 1, 2, {}, QLORA),
    ("27b-short", "h100", 1, 2048, 4, 1, {}, LORA),
    ("2b-softcap", "a100", 2, 4096, 1, 2, {}, {"recompute_level": "elementwise"}),
    ("0.5b", "h100", 1, 128, 1, 1, {}, {}),
]
QUICK = {3}


def clocked_step(folder, gpu, ranks, arguments=(), **flags):
    """The simulator's estimate of the second step."""
    report = folder / "report.json"
    records = [{"input_ids": [7] * flags["seq_len"]}] * 2 * flags.pop("samples")
    flags |= {"data": product.write_jsonl(folder / "data.jsonl", records), "no_export": True}
    flags |= gpus.flags(ranks, gpu=gpu, values=False, report=report)

    def after(steps):
        product.run(
            "train", *arguments, output=folder / "out", overwrite=True, max_steps=steps, **flags
        )
        return max(gpu["estimated_seconds"] for gpu in gpus.counts(report))

    return after(2) - after(1)


def attention_for(name, gpu):
    """What start-up's trial would choose. The trial itself reads the host's real clock."""
    if gpu == "t4" or name in ("2b-softcap", "27b-short"):
        return None
    return "cudnn" if gpu == "h100" else "flash"


@gpus.needed
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(
    "mix",
    [
        pytest.param(mix, id=f"{i}-{mix[0]}-{mix[1]}", marks=[pytest.mark.full] * (i not in QUICK))
        for i, mix in enumerate(MIXES)
    ],
)
def test_the_time_is_the_clocks(tmp_path, mix):
    name, gpu, ranks, length, micro_batch, grad_accum, settings, flags = mix
    model = write_dummy_model(tmp_path / "model", name, num_hidden_layers=4)
    flags = {"model": model, "dtype": "bf16", "seq_len": length, **flags}
    flags |= {"micro_batch": micro_batch, "grad_accum": grad_accum}
    flags |= {"set": product.assignments(settings), "attention": attention_for(name, gpu)}
    step = product.run_json("plan", gpu=gpu, nproc=ranks, **flags)["step"]
    clocked = clocked_step(tmp_path, gpu, ranks, samples=step["tokens"] // length, **flags)
    print(f"{name} on {gpu}: {clocked:.4f} s, planned {step['seconds'] / clocked - 1:+.1%}")
    assert step["seconds"] == pytest.approx(clocked, rel=0.15)


def set_to(settings):
    return ["--set", *product.assignments(settings)]


@gpus.needed
@pytest.mark.full
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(
    ("name", "gpu", "flags", "more"),
    [
        ("8b", "l40s", {"seq_len": 2048, **QLORA}, []),
        ("8b", "h100", {"seq_len": 4096, "recompute": True}, []),
        ("a3b", "l40s", {"seq_len": 4096}, [["--stage", "2", *set_to(expert_parallel(4))]]),
    ],
)
def test_the_first_choice_is_about_the_clocks_best(tmp_path, name, gpu, flags, more):
    model = write_dummy_model(tmp_path / "model", name, num_hidden_layers=4, vocab_size=16384)
    flags = {"model": model, "dtype": "bf16", "attention": attention_for(name, gpu), **flags}
    plan = product.run_json("plan", gpu=gpu, nproc=4, **flags)
    chosen = shlex.split(plan["suggestions"][0]["flags"])
    plain = ["--recompute-level", "none"]
    others = [[], ["--stage", "0", *plain], ["--stage", "2", *plain], plain, *more]
    others += [["--grad-accum", "4", *plain, *set_to({axis: 4})] for axis in (TP, SP)]
    first, *rest = (
        clocked_step(tmp_path, gpu, 4, samples=4, arguments=words, **flags)
        for words in [chosen, *others]
    )
    print(chosen, first, rest)
    assert first <= 1.1 * min(rest)


def plan_for(folder, name, *arguments, status=0, **flags):
    flags = {"model": write_dummy_model(folder / name, name), "dtype": "bf16", **flags}
    return product.run_json("plan", *arguments, status=status, **flags)


def test_a_named_gpu_gives_the_memory_and_the_hours(tmp_path):
    flags = {"seq_len": 1024, "max_steps": 7200}
    h100, t4 = (plan_for(tmp_path, "0.5b", gpu=gpu, dtype=None, **flags) for gpu in ("H100", "t4"))
    assert (h100["device_limit_bytes"], t4["device_limit_bytes"]) == (80 << 30, 15 << 30)
    assert h100["hours"] == pytest.approx(2 * h100["step"]["seconds"])
    assert t4["step"]["seconds"] > 5 * h100["step"]["seconds"]
    unknown = plan_for(tmp_path, "0.5b", gpu_memory="24GiB", **flags)
    assert unknown["step"]["seconds"] is None and unknown["hours"] is None
    assert "rtx4090" in product.refusal("plan", model=tmp_path / "0.5b", gpu="rtx4080")


def test_70b_trains_in_full_on_16_gpus_with_tensor_parallelism(tmp_path):
    flags = {"gpu": "h100", "nnodes": 2, "nproc": 8, "seq_len": 2048}
    suggestions = plan_for(tmp_path, "70b", status=3, **flags)["suggestions"]
    first = next(one for one in suggestions if "offload" not in one["flags"])
    assert first["same_mathematics"] and TP in first["flags"]
    assert plan_for(tmp_path, "70b", *shlex.split(first["flags"]), **flags)["fits"]


def test_qlora_on_pcie_gpus_should_not_shard_its_weights(tmp_path):
    flags = {"gpu": "rtx4090", "nproc": 4, "seq_len": 2048, **QLORA}
    given = plan_for(tmp_path, "8b", **flags)
    (faster,) = given["suggestions"]
    pasted = plan_for(tmp_path, "8b", *shlex.split(faster["flags"]), **flags)
    assert pasted["step"]["within_hosts_bytes"] < given["step"]["within_hosts_bytes"] / 40
    assert pasted["step"]["seconds"] == faster["step_seconds"] < given["step"]["seconds"] / 1.5
    assert pasted["suggestions"] == []
    assert plan_for(tmp_path, "8b", auto_fit=True, **flags)["step"] == pasted["step"]


def test_two_hosts_want_to_shard_within_each(tmp_path):
    flags = {"gpu": "h100", "nnodes": 2, "nproc": 8, "seq_len": 4096, "grad_accum": 4}
    (faster,) = plan_for(tmp_path, "8b", **flags)["suggestions"]
    assert "--shard-size 8" in faster["flags"]


@gpus.needed
def test_auto_fit_takes_another_grid_and_trains_the_same_model(harness, tmp_path, out):
    """Each rank's sample is so short that its experts should stay where they are."""
    flags = {"model": write_dummy_model(tmp_path / "model", "a3b-layers", num_hidden_layers=2)}
    flags |= {"dtype": "bf16", "seq_len": 64, "auto_fit": True, "no_export": True}
    flags |= {"data": product.write_jsonl(tmp_path / "data.jsonl", [{"input_ids": [7] * 64}] * 2)}
    run = product.train(out, **flags, **gpus.flags(2, gpu="l40s", values=False))
    planned = product.run_json("plan", gpu="l40s", nproc=2, **flags)["run"]
    assert "-parallel 2" in planned and planned.split(")")[1].split(";")[0] in run.log
    assert run.column("samples") == [2]
    again = json.loads((out / "config.json").read_text())
    assert again["train_batch_size"] == 2


@pytest.mark.parametrize(("name", "memory"), [("32b", 24), ("70b", 46), ("oss-20b", 16)])
def test_qlora_fits_the_gpus_that_people_own(tmp_path, name, memory):
    plan = plan_for(tmp_path, name, gpu_memory=f"{memory}GiB", seq_len=2048, **QLORA)
    assert 0 < plan["rank"]["host"]["weights"] < plan["rank"]["device"]["weights"] / 2


@gpus.needed
@pytest.mark.full
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("name", ["32b", "70b", "oss-20b"])
def test_two_layers_of_those_run_within_their_plan(tmp_path, out, name):
    flags = {"model": write_dummy_model(tmp_path / "model", name, num_hidden_layers=2), **QLORA}
    flags |= {"data": product.write_jsonl(tmp_path / "data.jsonl", [{"input_ids": [7] * 2048}] * 2)}
    flags |= {"dtype": "bf16", "seq_len": 2048, "head_rows": 512, "no_export": True}
    whole = product.run_json("plan", gpu_memory="80GiB", **flags)["device_bytes"]
    flags["gpu_memory"] = whole - 1500 * product.MIB
    plan = product.run_json("plan", **flags)
    machine = gpus.flags(memory=plan["device_bytes"] - plan["context_bytes"], values=False)
    assert "stay in RAM" in product.train(out, **flags, **machine).log
