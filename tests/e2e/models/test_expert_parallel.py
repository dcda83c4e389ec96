"""Expert parallelism must change nothing but rounding, whichever experts the tokens choose."""

import json

import gpus
import oracle
import product
import pytest
import tiny
import torch
from dummy_weights import write_dummy_model
from matrix import each_value, most_pairs
from models.test_experts import loss_of_each_alone
from oracle import BRIEF
from product import SP, STRESS, TP, expert_parallel, offloaded

GRIDS = {
    "2": (2, expert_parallel(2)),
    "3": (3, expert_parallel(3)),
    "2 of 4": (4, expert_parallel(2)),
    "2 with tensor": (4, expert_parallel(2) | {TP: 2}),
    "4 with sequence": (4, expert_parallel(4) | {SP: 2}),
    "2 in replicas": (4, expert_parallel(2) | {"zero_optimization.mics_shard_size": 2}),
}
FROM_HOST = {"activation_checkpointing.cpu_checkpointing": True}
MEMORY = {
    "plain": {},
    "elementwise": {"recompute_level": "elementwise", "grad_accum": 3},
    "tiled": {"pass_tokens": 160, "tile_tokens": 40, "settings": FROM_HOST},
    "offloaded": {"settings": offloaded("cpu", "cpu")},
    "kept gathered": {"settings": {product.STAGE_3_LIVE: 1e9}, "no_fused_kernels": True},
}


def on_grid(grid, device="cpu", settings=None, **flags):
    ranks, sizes = GRIDS[grid]
    machine = gpus.flags(ranks) if device == "gpus" else {"nproc": ranks, "stress_streams": STRESS}
    return {"settings": sizes | (settings or {}), **machine, **flags}


# The models have 5 or 7 experts, and the third step has fewer samples than there are ranks.
@pytest.mark.gpu
@most_pairs(
    name=["qwen3-moe", "gpt-oss", "mixtral", "qwen3.5-moe", "gemma4-moe", "nemotron-h-moe"],
    grid=[*GRIDS],
    stage=[0, 1, 2, 3],
    memory=[*MEMORY],
    device=["cpu", "gpus"],
    cover_only=True,
)
def test_fp32(harness, out, name, grid, stage, memory, device):
    run = harness.check(out, name, BRIEF, stage=stage, **on_grid(grid, device, **MEMORY[memory]))
    assert "expert-parallel" in run.log


@gpus.needed
@gpus.cutlass_needed
@pytest.mark.parametrize("capability", [90, pytest.param(86, marks=pytest.mark.full)])
def test_bf16_with_a_grouped_matmul(harness, out, capability):
    flags = {"settings": expert_parallel(2), **gpus.flags(2, capability=capability)}
    assert (
        "in one launch"
        in harness.check(out, "qwen3-moe-aligned", oracle.FULL_BATCH_BF16, **flags).log
    )


def with_one_favourite(folder):
    """Saves a model whose tokens all choose the first two of its five experts."""
    model = tiny.make_model("gpt-oss")
    for layer in model.model.layers:
        layer.mlp.router.bias.data[:2] += 20
    model.save_pretrained(folder)
    return folder


@pytest.mark.gpu
@each_value(recompute=[False, True], trained=["all", "experts"], device=["cpu", "gpus"])
def test_all_tokens_may_choose_one_rank(harness, tmp_path, out, recompute, trained, device):
    model = oracle.load(with_one_favourite(tmp_path / "model"))
    for name, parameter in model.named_parameters():
        parameter.requires_grad = trained == "all" or "experts" in name
    expected = oracle.train(model, harness.samples, BRIEF)
    flags = {"model": tmp_path / "model", "recompute": recompute}
    flags |= {"freeze": trained == "experts" and r"^(?!.*experts)"}
    run = harness.train(out, recipe=BRIEF, **on_grid("3", device, **flags))
    assert run.column("idle_experts")[0] == 6
    ours = oracle.trajectory_of(run)
    ours.weights = {name: ours.weights[name] for name in expected.weights}
    oracle.assert_matches(ours, expected)


@gpus.needed
def test_the_plan_holds_if_all_tokens_choose_one_rank(tmp_path, out):
    sizes = {"num_local_experts": 8, "intermediate_size": 2048, "hidden_size": 16}
    model = tiny.make_model("gpt-oss", max_position_embeddings=64, **sizes)
    for layer in model.model.layers:
        layer.mlp.router.bias.data[:2] += 20
    model.save_pretrained(tmp_path / "model")
    flags = {"model": tmp_path / "model", "seq_len": 64, "micro_batch": 64, "dtype": "fp32"}
    flags |= {"data": product.write_jsonl(tmp_path / "data.jsonl", [{"input_ids": [7] * 64}] * 256)}
    flags |= {"set": product.assignments(expert_parallel(4)), "no_export": True}
    plan = product.run_json("plan", gpu_memory="80GiB", nproc=4, **flags)
    planned = plan["device_bytes"] - plan["context_bytes"] - plan["nccl_bytes"]
    # One rank gets the 32,768 routed tokens of all four, and would save 0.75 GiB in each layer.
    assert planned < 1.5 * 2**30
    machine = gpus.flags(4, memory=planned + 4 * 24 * product.MIB)
    env = {"NCCL_MAX_NCHANNELS": "2"}
    assert product.train(out, no_fit_check=True, env=env, **flags, **machine).metrics


def test_the_routers_loss_and_load(harness, tmp_path, out):
    model = oracle.load(harness.model("qwen3-moe"))
    model.router_aux_loss_coef = 0.5
    expected = oracle.train(model, harness.samples, BRIEF, loss_of_each_alone)
    flags = {"router_aux_loss": 0.5, "eval_data": harness.data}
    run = harness.train(out, "qwen3-moe", BRIEF, **on_grid("4 with sequence", **flags))
    oracle.assert_matches(oracle.trajectory_of(run), expected)
    alone = harness.train(tmp_path / "alone", "qwen3-moe", BRIEF, **flags)
    for metric in ("max_expert_load", "idle_experts", "router_aux_loss"):
        assert run.column(metric) == pytest.approx(alone.column(metric), rel=1e-4)
    assert run.metrics[-1]["eval_loss"] == pytest.approx(alone.metrics[-1]["eval_loss"], rel=1e-4)


@each_value(
    name=["qwen3-moe", "gpt-oss"], grid=["3", "2 with tensor", "2 of 4"], base=[None, "nf4"]
)
def test_adapters_are_those_of_one_rank(harness, tmp_path, name, grid, base):
    """test_lora.py holds one rank to PEFT and bitsandbytes."""
    flags = {"lora_rank": 3, "quantize_base": base}
    alone = harness.train(tmp_path / "alone", name, BRIEF, **flags)
    run = harness.train(tmp_path / "divided", name, BRIEF, **on_grid(grid, **flags))
    assert any("experts" in tensor for tensor in run.weights)
    assert run.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=1e-4)
    torch.testing.assert_close(run.weights, alone.weights, rtol=0, atol=1e-4)


@pytest.mark.parametrize("lora", [None, 3])
def test_checkpoints_move_between_layouts(harness, tmp_path, out, lora):
    flags = {"name": "mixtral", "recipe": BRIEF, "lora_rank": lora}
    saving = flags | {"save_steps": 100, "resume": "auto"}
    harness.train(out, max_steps=1, nproc=3, **saving)
    harness.train(out, max_steps=2, **on_grid("2 with tensor", **saving))
    harness.train(out, max_steps=3, stage=1, **on_grid("3", **saving))
    run = harness.train(out, nproc=2, **saving)
    alone = harness.train(tmp_path / "alone", **flags)
    assert run.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=1e-4)
    torch.testing.assert_close(run.weights, alone.weights, rtol=0, atol=1e-4)


def test_generation(harness):
    flags = {"model": harness.model("qwen3-moe"), "nproc": 3, "dtype": "fp32", "prompt": "Low"}
    flags |= {"set": product.assignments(expert_parallel(3)), "max_new_tokens": 6}
    ours = product.run_json("generate", **flags)
    ids = torch.tensor([ours["prompt_token_ids"] + ours["token_ids"]])
    assert ours["token_ids"] == oracle.load(flags["model"])(ids).logits[0].argmax(1).tolist()[2:-1]


@pytest.mark.parametrize(
    ("name", "ranks", "section", "words"),
    [
        ("mixtral", 4, {"autoep_size": 3}, "The sizes that work are 1, 2, 4"),
        ("mixtral", 6, {"autoep_size": 6}, "only 5 experts. The sizes that work are 1, 2, 3"),
        ("llama", 2, {"autoep_size": 2}, "no experts"),
        ("mixtral", 2, {"autoep_size": 2, "route_scale": 2.5}, "route_scale"),
        ("mixtral", 2, {"autoep_size": 2, "route_norm": False}, "route_norm"),
        ("mixtral", 2, {"autoep_size": 2, "score_apply": "pre"}, "score_apply"),
    ],
)
def test_what_cannot_be_honoured_is_refused(harness, tmp_path, name, ranks, section, words):
    config = product.write_json(
        tmp_path / "ds.json", {"expert_parallel": {"enabled": True} | section}
    )
    flags = harness.flags(name, config=config, nproc=ranks, device="cpu")
    assert words in product.refusal("plan", **flags)


def test_deepspeeds_other_keys(harness, tmp_path):
    def plan(**section):
        config = product.write_json(tmp_path / "ds.json", {"expert_parallel": section})
        return product.run("plan", **harness.flags("mixtral", config=config, nproc=2, device="cpu"))

    defaults = {"route_scale": 1.0, "score_func": "auto", "load_balance_coeff": None}
    done = plan(enabled=True, autoep_size=2, preset_model="mixtral", **defaults)
    assert (
        "expert-parallel 2" in done.stdout and "no effect in zerotrain: preset_model" in done.stderr
    )
    done = plan(enabled=False, autoep_size=2, route_scale=2)
    assert "expert-parallel" not in done.stdout and "autoep_size has no effect" in done.stderr


def step_on_four_pcie_gpus(folder, settings, **flags):
    """The simulator's report of the second step, for four layers of Qwen3-30B-A3B."""
    folder.mkdir()
    records = [{"input_ids": [7] * flags["seq_len"]}] * 8
    flags |= {"model": write_dummy_model(folder / "model", "a3b-layers"), "dtype": "bf16"}
    flags |= {"data": product.write_jsonl(folder / "data.jsonl", records), "no_export": True}
    flags |= {"set": product.assignments(settings), "attention": "flash"}
    flags |= gpus.flags(4, gpu="l40s", values=False, report=folder / "report.json")

    def after(steps):
        product.run("train", output=folder / str(steps), max_steps=steps, **flags)
        return gpus.counts(folder / "report.json")[0]

    first, both = after(1), after(2)
    return {key: both[key] - first[key] for key in ("collective_bytes", "estimated_seconds")}


@gpus.needed
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(
    ("flags", "figure", "gain"),
    [
        ({"seq_len": 512}, "collective_bytes", 8),
        pytest.param(
            {"seq_len": 4096, "lora_rank": 16, "recompute": True},
            "estimated_seconds",
            2,
            marks=pytest.mark.full,
        ),
    ],
)
def test_it_beats_gathering_the_experts_on_short_passes(tmp_path, flags, figure, gain):
    gathered = step_on_four_pcie_gpus(tmp_path / "gathered", {}, **flags)
    divided = step_on_four_pcie_gpus(tmp_path / "divided", expert_parallel(4), **flags)
    print(json.dumps([gathered, divided]))
    assert gathered[figure] > gain * divided[figure]
