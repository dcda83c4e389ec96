"""MoE models: their files, idle experts, the routers' loss and the grouped matmul."""

import json
import shutil
from dataclasses import replace

import gpus
import oracle
import product
import pytest
import tiny
import torch
from oracle import BRIEF
from product import TP
from safetensors.torch import save_file


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe"])
def test_fused_experts_are_exported_fused(harness, tmp_path, out, name):
    folder = shutil.copytree(harness.model(name), tmp_path / "model")
    fused = oracle.load(folder).state_dict()
    assert fused.keys() != product.read_weights(folder).keys()
    save_file(fused, folder / "model.safetensors", {"format": "pt"})
    run = harness.check(out, name, BRIEF, model=folder, nproc=2)
    assert run.weights.keys() == fused.keys()


def test_a_missing_expert_is_named(harness, tmp_path):
    folder = shutil.copytree(harness.model("mixtral"), tmp_path / "model")
    weights, lost = (
        product.read_weights(folder),
        "model.layers.1.block_sparse_moe.experts.0.w1.weight",
    )
    save_file({k: v.clone() for k, v in weights.items() if k != lost}, folder / "model.safetensors")
    assert lost in product.refusal("eval", **harness.flags(model=folder))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags", [{"nproc": 3}, {"nproc": 2, "recompute": True, "settings": {TP: 2}}]
)
def test_experts_and_a_rank_with_no_token(harness, tmp_path, out, flags):
    tiny.make_model("qwen3-moe-aligned", num_experts=61).save_pretrained(tmp_path / "model")
    samples = harness.samples[-2:]
    model = oracle.load(tmp_path / "model")
    logits = [model(torch.tensor([s["input_ids"]]), output_router_logits=True) for s in samples]
    chosen = torch.cat([torch.stack(out.router_logits) for out in logits], 1).topk(3).indices
    loads = torch.stack([layer.flatten().bincount(minlength=61) for layer in chosen]).double()

    data = product.write_jsonl(tmp_path / "data.jsonl", samples)
    run = harness.train(out, recipe=BRIEF, model=tmp_path / "model", data=data, **flags)
    oracle.assert_matches(oracle.trajectory_of(run), oracle.train(model, samples, BRIEF))
    assert run.column("idle_experts")[0] == (loads == 0).sum() > 0
    assert run.column("max_expert_load")[0] == pytest.approx(loads.max() / loads.mean())


def loss_of_each_alone(model, samples):
    """transformers' own sum of the two losses, weighted by each sample's targets."""
    total = count = 0
    for sample in samples:
        ids, labels = (torch.tensor([sample[key]]) for key in ("input_ids", "labels"))
        if targets := (labels[0, 1:] != -100).sum():
            total += targets * model(ids, labels=labels, output_router_logits=True).loss
            count += targets
    return total / count


TILES = {"recompute": True, "pass_tokens": 160, "tile_tokens": 40}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen3-moe", {"nproc": 3, "no_dropout": True}),
        ("mixtral", {"nproc": 2, "settings": {TP: 2}, **TILES}),
    ],
)
def test_the_routers_loss_is_transformers_for_each_sequence(harness, out, name, flags):
    model = oracle.load(harness.model(name))
    plain = oracle.mean_loss(model, harness.samples[: BRIEF.batch]).item()
    model.router_aux_loss_coef = 0.5
    expected = oracle.train(model, harness.samples, BRIEF, loss_of_each_alone)
    run = harness.train(out, name, BRIEF, router_aux_loss=0.5, eval_data=harness.data, **flags)
    oracle.assert_matches(oracle.trajectory_of(run), expected)
    first, last = run.metrics[0], run.metrics[-1]
    assert first["loss"] - 0.5 * first["router_aux_loss"] == pytest.approx(plain, rel=1e-5)
    held_out = oracle.mean_loss(model, harness.samples).item()
    assert last["eval_loss"] == pytest.approx(held_out, rel=1e-4)


def test_the_models_config_may_turn_the_routers_loss_on(harness, tmp_path, out):
    folder = shutil.copytree(harness.model("mixtral"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config |= {"output_router_logits": True, "router_aux_loss_coef": 0.25}
    product.write_json(folder / "config.json", config)
    expected = loss_of_each_alone(oracle.load(folder), harness.samples[: BRIEF.batch]).item()
    run = harness.train(out, model=folder, max_steps=1)
    assert run.column("loss") == pytest.approx([expected], rel=1e-5)
    dense = harness.flags(output=tmp_path / "dense", router_aux_loss=0.1)
    assert "no experts" in product.refusal("train", **dense)


@gpus.needed
@gpus.cutlass_needed
@pytest.mark.parametrize(
    ("capability", "kernel", "flags"),
    [
        (90, "LibTorch", {"grad_accum": 3}),
        (86, "CUTLASS", {"grad_accum": 3, **TILES}),
        pytest.param(90, "LibTorch", {}, marks=pytest.mark.full),
        pytest.param(120, "CUTLASS", {"settings": {TP: 2}}, marks=pytest.mark.full),
    ],
)
def test_the_grouped_matmul_of_a_gpu(harness, out, capability, kernel, flags):
    flags = flags | gpus.flags(2, capability=capability)
    run = harness.check(out, "qwen3-moe-aligned", oracle.FULL_BATCH_BF16, **flags)
    assert f"in one launch, by {kernel}" in run.log and "warning" not in run.log


@gpus.needed
@gpus.cutlass_needed
def test_a_faulty_grouped_matmul_is_replaced(harness, out):
    library = product.BIN / "libbroken_grouped_matmul.so"
    env = {"BROKEN_GROUPED_MATMUL": "1", "LD_PRELOAD": str(library)}
    flags = {"env": env, **gpus.flags(capability=90)}
    run = harness.check(out, "qwen3-moe-aligned", oracle.FULL_BATCH_BF16, **flags)
    assert "cannot use LibTorch's grouped matmul here: it gives a wrong" in run.log
    assert "in one launch, by CUTLASS" in run.log


@gpus.needed
def test_sinks_in_the_flash_kernel(harness, tmp_path, out):
    """Every token goes to every expert, so 16-bit rounding cannot change the routing."""
    tiny.make_model("gpt-oss", num_experts_per_tok=5).save_pretrained(tmp_path / "model")
    recipe = oracle.FULL_BATCH_BF16
    run = harness.train(out, recipe=recipe, model=tmp_path / "model", **gpus.flags(2))
    assert "the flash kernel" in run.log
    pytorch, exact = (
        oracle.train(oracle.load(tmp_path / "model"), harness.samples, r)
        for r in (recipe, replace(recipe, dtype="fp32"))
    )
    ours = oracle.trajectory_of(run)
    oracle.assert_as_accurate(ours, pytorch, exact)
    for name in (name for name in exact.weights if name.endswith("sinks")):
        moved = exact.weights[name] - exact.start[name]
        assert torch.cosine_similarity(ours.weights[name] - exact.start[name], moved, 0) > 0.95
