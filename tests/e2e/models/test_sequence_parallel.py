"""Sequence parallelism must change nothing but rounding."""

import json

import gpus
import oracle
import product
import pytest
import tiny
import torch
from dummy_weights import write_dummy_model
from matrix import most_pairs, quick_ones_of
from oracle import BRIEF, Recipe
from product import SP, STRESS, TP, offloaded

FROM_HOST = {"activation_checkpointing.cpu_checkpointing": True}
MEMORY = {
    "plain": {},
    "elementwise": {"recompute_level": "elementwise", "grad_accum": 3},
    "tiled": {"pass_tokens": 160, "tile_tokens": 40, "settings": FROM_HOST},
    "offloaded": {"settings": offloaded("cpu", "cpu")},
}


def on_grid(grid, device="cpu", settings=None, **flags):
    """`grid` has the tensor-parallel size, the sequence-parallel size, and the number of groups."""
    tp, sp, groups = map(int, grid.split("x"))
    ranks = tp * sp * groups
    machine = gpus.flags(ranks) if device == "gpus" else {"nproc": ranks, "stress_streams": STRESS}
    return {"settings": {TP: tp, SP: sp, **(settings or {})}, **machine, **flags}


# The llama's 9 heads and 3 key-value heads divide unevenly in 2, evenly in 3, and are shared in 4.
@pytest.mark.gpu
@most_pairs(
    grid=["1x2x1", "1x3x1", "1x4x1", "1x2x2", "2x2x1"],
    stage=[0, 1, 2, 3],
    memory=[*MEMORY],
    device=["cpu", "gpus"],
    cover_only=True,
)
def test_fp32(harness, out, grid, stage, memory, device):
    run = harness.check(out, stage=stage, **on_grid(grid, device, **MEMORY[memory]))
    assert f"sequence-parallel {grid[2]}" in run.log
    assert run.column("samples")[0] == Recipe().batch


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "device"), [("fp16", "cpu"), pytest.param("bf16", "gpus", marks=gpus.needed)]
)
def test_16_bits(harness, out, dtype, device):
    recipe = Recipe(dtype=dtype, loss_scale=256 if dtype == "fp16" else 1)
    harness.check(out, "llama-64", recipe, **on_grid("1x4x1", device))


def short_samples(harness):
    """In passes of their own, the first two leave some of three ranks without a token."""
    samples = [{"input_ids": [5, 9]}, {"input_ids": [7]}]
    return [sample | {"labels": sample["input_ids"]} for sample in samples] + harness.samples[4:8]


QUICK = ["gemma2", "gemma4", "gpt-oss", "qwen3.5-moe", "phi3-longrope", "ministral3", "gpt2"]
QUICK += ["deepseek-v3", "lfm2", "nemotron-h"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", quick_ones_of(tiny.MODELS, QUICK))
def test_each_family_with_ranks_that_get_no_tokens(harness, tmp_path, out, name):
    samples = short_samples(harness)
    data = product.write_jsonl(tmp_path / "data.jsonl", samples)
    flags = on_grid("1x3x1", data=data, pass_tokens=0, micro_batch=1, recompute="gemma" in name)
    run = harness.train(out, name, BRIEF, **flags)
    expected = oracle.train(oracle.load(harness.model(name)), samples, BRIEF)
    oracle.assert_matches(oracle.trajectory_of(run), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("grid", ["1x4x1", "2x2x1"])
def test_delta_nets_key_heads_may_be_shared(harness, out, grid):
    harness.check(out, "qwen3.5", **on_grid(grid))


def test_only_a_head_norm_trains_on_a_rank_without_tokens(harness, tmp_path, out):
    samples = short_samples(harness)
    model = oracle.load(harness.model("qwen3"))
    for name, parameter in model.named_parameters():
        parameter.requires_grad = "q_norm" in name
    expected = oracle.train(model, samples, BRIEF)
    flags = {"data": product.write_jsonl(tmp_path / "data.jsonl", samples), "pass_tokens": 0}
    flags |= {"micro_batch": 1, "freeze": r"^(?!.*q_norm)"}
    run = harness.train(out, "qwen3", BRIEF, **on_grid("1x3x1", **flags))
    assert run.column("grad_norm") == pytest.approx(expected.norms, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "changes", "flags"),
    [
        ("llama", {}, {"packing": True, "seq_len": 64}),
        ("gpt2", {"attn_pdrop": 0.2, "embd_pdrop": 0.1, "resid_pdrop": 0.15}, {}),
        ("llama", {}, {"lora_rank": 4, "lora_dropout": 0.2, "quantize_base": "nf4"}),
        ("qwen3-moe", {}, {"router_aux_loss": 0.5}),
    ],
)
def test_the_metrics_are_those_of_one_rank(harness, tmp_path, name, changes, flags):
    """Other tests hold one rank to the oracles with packing, dropout and the routers' loss."""
    tiny.make_model(name, **changes).save_pretrained(tmp_path / "model")
    flags = flags | {"model": tmp_path / "model", "eval_data": harness.data}
    alone, split = (
        harness.train(tmp_path / grid, name, BRIEF, **on_grid(grid, **flags))
        for grid in ("1x1x1", "1x2x2")
    )
    for ours, expected in zip(split.metrics, alone.metrics, strict=True):
        for key in expected:
            if not any(word in key for word in ("time", "_per_s", "bytes", "passes", "_s")):
                assert ours[key] == pytest.approx(expected[key], rel=1e-4), key


def test_checkpoints_move_to_and_from_it(harness, out):
    saving = {"save_steps": 100, "resume": "auto"}
    harness.train(out, max_steps=2, nproc=3, **saving)
    harness.train(out, max_steps=4, shard_size=2, **on_grid("1x4x1", **saving))
    harness.train(out, max_steps=6, stage=1, **on_grid("2x2x1", **saving))
    harness.check(out, nproc=2, **saving)


def test_evaluation_and_generation(harness):
    flags = {"model": harness.model(), "nproc": 2, "dtype": "fp32", "set": f"{SP}=2"}
    model = oracle.load(harness.model())
    result = product.run_json("eval", data=harness.data, **flags)
    assert result["loss"] == pytest.approx(oracle.mean_loss(model, harness.samples).item(), 1e-5)
    done = product.run("generate", prompt="Low", max_new_tokens=5, json=True, **flags)
    ours = json.loads(done.stdout)
    ids = torch.tensor([ours["prompt_token_ids"] + ours["token_ids"]])
    assert ours["token_ids"] == model(ids).logits[0].argmax(1).tolist()[2:-1]
    assert f"{SP} has no effect" in done.stderr


@pytest.mark.parametrize(
    ("ranks", "settings", "words"),
    [
        (4, {SP: 3}, "The sizes that work are 1, 2, 4; or try --nproc 6"),
        (4, {SP: 4, TP: 2}, "tensor-parallel groups, which is 2"),
        (12, {SP: 12}, "only 9 heads. The sizes that work are 1, 2, 3, 4, 6"),
        (8, {SP: 4, TP: 2}, "only 3 heads on a tensor-parallel rank. The sizes that work are 1, 2"),
    ],
)
def test_an_impossible_grid_is_refused(harness, ranks, settings, words):
    flags = harness.flags(nproc=ranks, device="cpu", set=product.assignments(settings))
    assert words in product.refusal("plan", **flags)


FOUR_MILLION = {"seq_len": 4_000_000, "dtype": "bf16", "head_rows": 512}
FOUR_MILLION |= {"set": product.assignments({SP: 8} | FROM_HOST | offloaded("cpu"))}


def test_llama_8b_fits_four_million_tokens_on_eight_gpus(tmp_path):
    flags = {"model": write_dummy_model(tmp_path, "8b"), "nproc": 8, **FOUR_MILLION}
    assert product.run_json("plan", gpu_memory="80GiB", host_memory="2TiB", **flags)["fits"]


@pytest.mark.full
@gpus.needed
@pytest.mark.xdist_group("large")
def test_two_layers_of_that_run_within_their_plan(tmp_path, out):
    flags = {"model": write_dummy_model(tmp_path / "model", "8b-two-layers"), **FOUR_MILLION}
    flags["data"] = product.write_jsonl(tmp_path / "data.jsonl", [{"input_ids": [7] * 4_000_000}])
    plan = product.run_json("plan", gpu_memory="80GiB", nproc=8, **flags)
    planned = plan["device_bytes"] - plan["context_bytes"]
    report = tmp_path / "report.json"
    machine = gpus.flags(8, capability=90, memory=planned, values=False, report=report)
    product.train(out, no_fit_check=True, no_export=True, attention="flash", **flags, **machine)
    peak = max(gpu["peak_bytes"] for gpu in gpus.counts(report))
    print(f"planned {planned / 2**30:.1f} GiB, took {peak / 2**30:.1f}")
    assert peak > 0.7 * planned
