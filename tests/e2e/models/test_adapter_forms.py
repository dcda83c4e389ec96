"""Adapters in the forms that other trainers and earlier releases of PEFT write."""

import json
import re

import oracle
import product
import pytest
import torch
from models.test_lora import peft, peft_trajectory, with_adapter
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def adapt(model, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=1, init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config).eval()


def assert_scores_and_merges_as(expected, harness, base, adapter, samples=None):
    samples = samples or harness.samples
    loss = oracle.mean_loss(expected, samples).item()
    data = product.write_jsonl(adapter.with_name("data.jsonl"), samples)
    ours = product.run_json("eval", model=base, adapter=adapter, data=data, nproc=2, micro_batch=40)
    assert ours["loss"] == pytest.approx(loss, rel=1e-5)
    product.run("consolidate", adapter, adapter.with_name("merged"), model=base)
    merged = oracle.load(adapter.with_name("merged"))
    assert oracle.mean_loss(merged, samples).item() == pytest.approx(loss, rel=1e-5)


def test_all_linear_on_an_moe_model_adapts_its_routers(harness, tmp_path, out):
    base, adapter = harness.model("qwen3-moe"), tmp_path / "adapter"
    model = adapt(oracle.load(base), target_modules="all-linear")
    model.save_pretrained(adapter)
    assert any("mlp.gate.lora_A" in name for name in product.read_weights(adapter))
    assert_scores_and_merges_as(model, harness, base, adapter)

    flags = {"adapter": adapter, "nproc": 2, "settings": {product.TP: 2}}
    run = harness.train(out, "qwen3-moe", oracle.BRIEF, eval_data=harness.data, **flags)
    expected = peft_trajectory(harness, base, adapter, recipe=oracle.BRIEF)
    oracle.assert_matches(oracle.trajectory_of(run), expected)
    loss = oracle.mean_loss(with_adapter(base, out / "adapter"), harness.samples)
    assert loss.item() == pytest.approx(run.metrics[-1]["eval_loss"], rel=1e-4)


def test_all_linear_on_an_moe_model_with_rslora(harness, tmp_path):
    base = harness.model("qwen3-moe")
    model = adapt(oracle.load(base), target_modules="all-linear", use_rslora=True)
    model.save_pretrained(tmp_path / "adapter")
    assert_scores_and_merges_as(model, harness, base, tmp_path / "adapter")


@pytest.mark.parametrize("name", ["llama", "llama-untied-biased"])
def test_an_embedding_and_a_head_that_were_resized_and_trained(harness, tmp_path, name):
    base, adapter = harness.model(name), tmp_path / "adapter"
    model = oracle.load(base)
    model.resize_token_embeddings(136, mean_resizing=False)
    model = adapt(model, target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    for tensor, values in model.named_parameters():
        values.data += 0.1 * torch.randn_like(values) * ("modules_to_save" in tensor)
    model.save_pretrained(adapter, save_embedding_layers=True)
    samples = [{"input_ids": list(range(first, 136, 4))} for first in range(4)]
    assert_scores_and_merges_as(model, harness, base, adapter, samples)


@pytest.mark.parametrize("name", ["qwen3-moe", "mixtral"])
def test_an_adapter_for_each_expert(harness, tmp_path, name):
    """Such files name the modules as the base's files do, so the merge is one sum for each."""
    torch.manual_seed(0)
    base, adapter, by_hand = harness.model(name), tmp_path / "adapter", tmp_path / "by-hand"
    weights, matrices = product.read_weights(base), {}
    for tensor, weight in weights.items():
        if re.search(r"\.experts\.|\.gate\.", tensor):
            down, up = torch.randn(2, weight.shape[1]) / 5, torch.randn(weight.shape[0], 2) / 5
            weights[tensor] = weight + 1.5 * up @ down
            module = "base_model.model." + tensor.removesuffix(".weight")
            matrices |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    oracle.load(base).config.save_pretrained(by_hand)
    save_file(weights, by_hand / "model.safetensors", {"format": "pt"})
    adapter.mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "lora_dropout": 0.05}
    product.write_json(adapter / "adapter_config.json", config)
    save_file(matrices, adapter / "adapter_model.safetensors")
    assert_scores_and_merges_as(oracle.load(by_hand), harness, base, adapter)

    flags = harness.flags(name, adapter=adapter, max_steps=0)
    assert "lora_dropout has no effect" in product.train(tmp_path / "out", **flags).log

    missing = next(tensor for tensor in matrices if ".experts.1." in tensor)
    del matrices[missing]
    save_file(matrices, adapter / "adapter_model.safetensors")
    assert ".experts.1." in product.refusal("eval", **harness.flags(name, adapter=adapter))


@pytest.mark.parametrize("name", ["llama", "llama-untied-biased"])
@pytest.mark.parametrize(("size", "rows"), [(136, [131, 133]), (136, None), (128, None)])
def test_an_adapter_that_was_saved_after_a_resize(harness, tmp_path, out, name, size, rows):
    base, adapter = harness.model(name), tmp_path / "adapter"
    model = oracle.load(base)
    model.resize_token_embeddings(size, mean_resizing=False)
    model = adapt(model, target_modules=["q_proj"], trainable_token_indices=rows)
    model.save_pretrained(adapter, save_embedding_layers=True)
    samples = [{"input_ids": list(range(first, size, 4))} for first in range(4)]
    assert_scores_and_merges_as(model, harness, base, adapter, samples)
    flags = harness.flags(name, adapter=adapter, output=out)
    assert "consolidate" in product.refusal("train", **flags)


def test_a_vision_towers_adapters_pass_only_while_they_add_nothing(harness, tmp_path):
    base, adapter = harness.model("multimodal-gemma3"), tmp_path / "adapter"
    model = adapt(oracle.load(base), target_modules=["q_proj", "v_proj"])
    model.save_pretrained(adapter)
    flags = harness.flags("multimodal-gemma3", adapter=adapter)
    assert "vision_tower" in product.refusal("eval", **flags)
    file = adapter / "adapter_model.safetensors"
    save_file(
        {n: t * (not re.search("vision.*lora_B", n)) for n, t in load_file(file).items()}, file
    )
    assert_scores_and_merges_as(model, harness, base, adapter)


def test_the_experts_adapters_of_peft_0_18_are_not_misread(harness, tmp_path):
    model = oracle.load(harness.model("mixtral"))
    adapt(model, target_modules=[], target_parameters=["experts.down_proj"]).save_pretrained(
        tmp_path
    )
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    product.write_json(tmp_path / "adapter_config.json", config | {"peft_version": "0.18.1"})
    assert "peft_version" in product.refusal("eval", **harness.flags("mixtral", adapter=tmp_path))
