"""The planner says what a run will take, why it does not fit, and what would."""

import functools
import json
import resource
import shlex
import shutil
import subprocess

import product
import pytest
import tiny
import torch
import transformers
from product import MIB, SIXTEEN_BITS, STAGE_3_LIVE, TP, offloaded
from safetensors.torch import save_file

GIB = 1 << 30
SIX_B = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
SIX_B |= {"num_key_value_heads": 4, "intermediate_size": 11008, "vocab_size": 64000}
STAGE_2 = {
    "fp16": {"enabled": True},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"},
    "train_batch_size": "auto",
}
# A suggestion gives the least memory that a run needs, so the head's chunks must not grow.
FEWEST_HEAD_ROWS = {"head_rows": 512}


@pytest.fixture
def six_b(tmp_path):
    transformers.LlamaConfig(**SIX_B).save_pretrained(tmp_path / "6b")
    config = product.write_json(tmp_path / "ds.json", STAGE_2)
    return {"model": tmp_path / "6b", "config": config, "nproc": 4, "gpu_memory": "12GiB"}


def test_the_6b_model_on_four_small_gpus(six_b):
    six_b |= FEWEST_HEAD_ROWS
    shown = product.run("plan", status=3, **six_b).stdout
    assert "Stage 2 keeps all 11.3 GiB of weights on every rank" in shown
    assert all(
        word in shown for word in ("gradients", "all-gather buffers", "CUDA overhead", "pinned")
    )

    plan = product.run_json("plan", status=3, **six_b)
    assert plan["fits"] is False
    assert plan["device_bytes"] == sum(plan["rank"]["device"].values()) > 12 * GIB
    (full,) = (s for s in plan["suggestions"] if s["same_mathematics"])
    assert "offload_optimizer.device=cpu" in full["flags"]
    each = 16 if "--grad-accum" in full["flags"] else 14  # accumulated gradients are in fp32
    assert each * 6.06e9 < full["host_bytes"] < (each + 2) * 6.06e9
    assert any("--lora-rank" in s["flags"] for s in plan["suggestions"])
    for suggestion in plan["suggestions"]:
        assert suggestion["flags"] in shown
        unmerged, merged = (
            product.run_json("plan", *shlex.split(suggestion["flags"]), pass_tokens=most, **six_b)
            for most in (0, None)
        )
        assert unmerged["device_bytes"] == suggestion["device_bytes"]
        assert merged["device_bytes"] <= 12 * GIB


def test_what_stays_a_full_fine_tune_comes_first_and_leaves_a_margin(six_b):
    flags = six_b | FEWEST_HEAD_ROWS | {"dtype": "bf16", "nproc": 1, "gpu_memory": "80GiB"}
    suggestions = product.run_json("plan", status=3, **flags)["suggestions"]
    adapts = ["--lora-rank" in suggestion["flags"] for suggestion in suggestions]
    assert adapts == sorted(adapts) and adapts[-1]
    assert "16-bit optimizer state" in suggestions[0]["summary"]
    for suggestion in suggestions:
        pasted = product.run_json("plan", *shlex.split(suggestion["flags"]), **flags)
        assert pasted["device_bytes"] == suggestion["device_bytes"] <= 76 * GIB


def test_a_plan_for_several_hosts(six_b):
    flags = six_b | {"gpu_memory": "80GiB", "set": ["zero_optimization.stage=3"]}
    one = product.run_json("plan", **flags | {"nproc": 8})
    two = product.run_json("plan", nnodes=2, **flags)
    assert two["device_bytes"] == one["device_bytes"]
    assert two["host_bytes"] == one["host_bytes"] / 2
    assert one["step"]["between_hosts_bytes"] == 0
    # Two gathers and a reduction, each of 7/8 of the weights on each of 8 links.
    assert one["step"]["within_hosts_bytes"] == pytest.approx(3 * 7 * 2 * 6.06e9, rel=0.05)
    assert two["step"]["between_hosts_bytes"] == one["step"]["within_hosts_bytes"] / 4


def test_with_little_ram_it_offers_the_disk_and_with_nothing_it_says_so(six_b):
    plan = product.run_json("plan", status=3, host_memory="32GiB", **six_b)
    (full,) = (s for s in plan["suggestions"] if s["same_mathematics"])
    assert "nvme" in full["flags"]
    assert full["host_bytes"] <= 32 * GIB < full["disk_bytes"]
    assert (
        "No placement fits"
        in product.run("plan", status=3, **six_b | {"gpu_memory": "1GiB"}).stdout
    )


def test_train_checks_before_it_loads(six_b, harness, out):
    flags = {**six_b, "data": harness.data, "output": out, "from_scratch": True}
    stderr = product.run("train", status=3, **flags).stderr
    assert "will not fit" in product.the_error(stderr)
    assert "--no-fit-check" in stderr
    assert not out.exists()


def test_auto_fit_trains_the_same_model_in_less_memory(harness, tmp_path, out):
    options = {"stage": 0, "nproc": 2, "seq_len": 40, "micro_batch": 18}
    plan = product.run_json("plan", model=harness.model(), device="cpu", nproc=2, dtype="fp32")
    limit = plan["rank"]["device"]["overhead"] + 900_000
    run = harness.check(out, auto_fit=True, gpu_memory=limit, **options)
    assert "--auto-fit takes" in run.log
    resolved = json.loads((out / "config.json").read_text())
    assert max(run.column("peak_memory_bytes")) < 900_000  # stage 0 alone takes more
    assert resolved["gradient_accumulation_steps"] > 1

    anyway = harness.train(tmp_path / "anyway", no_fit_check=True, host_memory="1MiB", **options)
    assert "warning: this run is not expected to fit" in anyway.log


@product.cpu_only("the limit is on the host's memory")
def test_running_out_of_memory_shows_the_memory_usage(harness, tmp_path, out):
    sizes = {"hidden_size": 64, "intermediate_size": 32768, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=16, num_attention_heads=1, **sizes)
    config.save_pretrained(tmp_path / "wide")
    data = product.write_jsonl(tmp_path / "long.jsonl", [{"input_ids": [1] * 2048}] * 8)
    flags = {"model": tmp_path / "wide", "data": data, "micro_batch": 8, "from_scratch": True}
    done = subprocess.run(
        product.command_line("train", output=out, no_fit_check=True, threads=1, **flags),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (GIB, GIB)),
    )
    assert done.returncode == 3, done.stderr
    error = product.the_error(done.stderr)
    assert all(word in error for word in ("GiB more of activations", "weights", "optimizer"))


SHAPES = {
    "llama": transformers.LlamaConfig(
        vocab_size=16000,
        hidden_size=768,
        intermediate_size=2048,
        num_hidden_layers=10,
        num_attention_heads=12,
        num_key_value_heads=4,
    ),
    "qwen2": transformers.Qwen2Config(
        vocab_size=60000,
        hidden_size=320,
        intermediate_size=1792,
        num_hidden_layers=24,
        num_attention_heads=5,
        num_key_value_heads=1,
        tie_word_embeddings=True,
    ),
    "gpt2": transformers.GPT2Config(n_embd=512, n_head=8, n_layer=12),
    "moe": transformers.Qwen3MoeConfig(
        vocab_size=16000,
        hidden_size=512,
        moe_intermediate_size=192,
        num_hidden_layers=8,
        num_attention_heads=8,
        num_key_value_heads=1,
        num_experts=32,
        num_experts_per_tok=4,
    ),
    "hybrid": transformers.Qwen3_5TextConfig(
        vocab_size=16000,
        hidden_size=512,
        intermediate_size=1792,
        num_hidden_layers=12,
        num_attention_heads=2,
        num_key_value_heads=1,
        linear_num_key_heads=2,
        linear_num_value_heads=6,
    ),
}
STAGE = "zero_optimization.stage"
FROM_HOST = {"activation_checkpointing.cpu_checkpointing": True}

# The model, the ranks, a rank's samples of 256 tokens, config keys and flags.
MIXES = [
    ("llama", 2, 2, {STAGE: 3} | offloaded("cpu", "cpu"), {"recompute": True}),
    ("qwen2", 1, 8, {STAGE: 3}, {"lora_rank": 16, "quantize_base": "nf4"}),
    ("llama", 1, 1, {STAGE: 0}, {}),
    ("llama", 2, 4, {STAGE: 1}, {"recompute_level": "elementwise"}),
    ("llama", 3, 2, {STAGE: 2, "communication_data_type": "fp32"}, {"grad_accum": 2}),
    ("llama", 4, 4, {STAGE: 3, TP: 2}, {"dtype": "fp32"}),
    ("llama", 2, 8, {STAGE: 3} | offloaded("nvme", "nvme"), {}),
    ("llama", 2, 8, {STAGE: 3, STAGE_3_LIVE: 1e9}, {"lora_rank": 32}),
    ("llama", 1, 16, {STAGE: 2} | SIXTEEN_BITS | FROM_HOST, {}),
    ("llama", 1, 4, {STAGE: 0}, {"freeze": r"embed|layers\.[0-5]\."}),
    ("qwen2", 2, 8, {STAGE: 2} | offloaded("cpu"), {"recompute": True, "dtype": "fp16"}),
    ("qwen2", 2, 4, {STAGE: 1, TP: 2}, {}),
    ("gpt2", 2, 4, {STAGE: 3}, {}),
    ("gpt2", 2, 8, {STAGE: 0, TP: 2}, {"lora_rank": 8, "dtype": "fp32"}),
    ("moe", 2, 8, {STAGE: 3}, {}),
    ("moe", 1, 16, {STAGE: 3}, {"lora_rank": 4, "recompute_level": "elementwise"}),
    ("hybrid", 2, 8, {STAGE: 3}, {}),
    ("hybrid", 1, 16, {STAGE: 2}, {"recompute": True}),
]
# Without --full, only these run. test_plan_on_gpus.py has an MoE and a hybrid model, at less cost.
QUICK = {0}


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        SHAPES[name].save_pretrained(folder)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(SHAPES[name])
        weights = {n: torch.full(p.shape, 0.01).bfloat16() for n, p in model.named_parameters()}
        save_file(weights, folder / "model.safetensors")
        return folder

    return make


@product.cpu_only("it measures the host's memory")
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(
    ("name", "ranks", "samples", "settings", "flags"),
    [
        pytest.param(*mix, marks=[pytest.mark.full] * (i not in QUICK))
        for i, mix in enumerate(MIXES)
    ],
)
def test_the_plan_is_what_the_system_measures(
    harness, large_model, tmp_path, name, ranks, samples, settings, flags
):
    machine = {"device": "cpu", "nproc": ranks, "threads": 1, "max_steps": 2, "no_export": True}
    idle = product.usage("train", **harness.flags(output=tmp_path / "idle", **machine)).peak_rss
    records = [{"input_ids": list(range(256))}] * samples * ranks * 2
    flags = {"dtype": "bf16", "model": large_model(name), "seq_len": 256, **machine, **flags}
    flags |= {"micro_batch": samples, "set": product.assignments(settings)}
    flags |= {
        "data": product.write_jsonl(tmp_path / "data.jsonl", records),
        "output": tmp_path / "out",
    }
    plan = product.run_json("plan", **flags)
    planned = plan["device_bytes"] + sum(plan["rank"]["host"].values())
    measured = product.usage("train", **flags).peak_rss - idle
    print(
        f"planned {planned / MIB:.0f} MiB, measured {measured / MIB:.0f}: {planned / measured:.3f}"
    )
    assert measured >= 500 * MIB
    assert 0.97 <= planned / measured <= 1.1


@pytest.mark.parametrize("command", ["eval", "generate"])
def test_inference_is_checked_and_what_it_suggests_fits(harness, tmp_path, command):
    model = shutil.copytree(harness.model(), tmp_path / "model")
    tiny.make_model("llama", hidden_size=180, num_hidden_layers=12).save_pretrained(model)
    flags = {"model": model, "nproc": 2, "dtype": "fp32", "device": "cpu", "json": True}
    flags |= {"data": harness.data} if command == "eval" else {"prompt": "Low", "max_new_tokens": 2}
    flags |= {"config": product.write_json(tmp_path / "stage-0.json", {})}
    expected = json.loads(product.run(command, **flags).stdout)
    overhead = 20 * MIB  # of two CPU ranks
    flags["gpu_memory"] = overhead + expected.pop("peak_memory_bytes")

    refusal = product.run(command, status=3, **flags).stderr
    assert "will not fit" in refusal and "--no-fit-check" in refusal
    assert "optimizer" not in refusal and "LoRA" not in refusal and "--auto-fit" not in refusal
    suggested = next(line for line in refusal.splitlines() if line.strip().startswith("--stage"))
    for remedy in (shlex.split(suggested), ["--no-fit-check"]):
        result = json.loads(product.run(command, *remedy, **flags).stdout)
        assert all(result[key] == pytest.approx(value) for key, value in expected.items())
