"""Each family trains, generates and exports as its transformers class does."""

import json
import shutil

import oracle
import product
import pytest
import tiny
import torch
from product import TP

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", tiny.MODELS)
@pytest.mark.parametrize("tensor_size", [pytest.param(1, marks=pytest.mark.full), 2])
def test_training_at_stage_3_and_split(workshop, out, name, tensor_size):
    run = workshop.check(out, name, nproc=2, settings={TP: tensor_size})
    exported = dict(oracle.load(out / "model").named_parameters())
    torch.testing.assert_close(exported, oracle.trajectory_of(run).weights, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gemma2", "gemma3"])
def test_bf16_with_recomputation(workshop, out, name):
    workshop.check(out, name, oracle.Recipe(dtype="bf16"), recompute_level="elementwise")


def test_the_path_of_a_device_without_fused_kernels(workshop, out):
    workshop.check(out, "gemma2", no_fused_kernels=True, micro_batch=36)


@pytest.mark.parametrize("name", ["llama-128", "mistral", "gemma2", "gemma3", "gpt-neox", "gptj"])
def test_generation_goes_past_the_window(workshop, name):
    folder = workshop.model(name)
    ours = product.run_json(
        "generate", model=folder, prompt="Low water", max_new_tokens=12, dtype="fp32"
    )
    ids = torch.tensor([ours["prompt_token_ids"] + ours["token_ids"]])
    likeliest = oracle.load(folder)(ids).logits[0].argmax(1).tolist()
    assert ours["token_ids"] == likeliest[len(ours["prompt_token_ids"]) - 1 : -1]


# name: (what transformers 5 writes, what 4 wrote in its place)
OLD_CONFIGS = {
    "gemma2": (["rope_parameters", "layer_types"], {"hidden_act": "gelu", "rope_theta": 1e4}),
    "gemma3": (
        ["rope_parameters", "layer_types", "tie_word_embeddings"],
        {"sliding_window_pattern": 2, "rope_local_base_freq": 50, "rope_theta": 1e6}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8}},
    ),
    "gpt-neox-sequential": (["rope_parameters"], {"rotary_pct": 0.5, "rotary_emb_base": 10000}),
    "qwen3-yarn-sliding": (["rope_parameters", "layer_types"], {"rope_scaling": tiny.YARN}),
    "phi3-longrope": (
        ["rope_parameters"],
        {
            "partial_rotary_factor": 0.5,
            "rope_scaling": {"type": "su", "short_factor": [1.1, 1.7, 2.5]},
        },
    ),
}


@pytest.mark.parametrize("name", OLD_CONFIGS)
def test_configs_as_transformers_4_wrote_them(workshop, tmp_path, name):
    folder = shutil.copytree(workshop.model(name), tmp_path / "model")
    newer, older = OLD_CONFIGS[name]
    config = json.loads((folder / "config.json").read_text())
    product.write_json(
        folder / "config.json", {k: v for k, v in config.items() if k not in newer} | older
    )
    loss = product.run_json("eval", **workshop.flags(name, model=folder, dtype="fp32"))["loss"]
    expected = oracle.mean_loss(oracle.load(workshop.model(name)), workshop.samples).item()
    assert loss == pytest.approx(expected, rel=1e-5)


def test_longrope_ends_at_its_original_context(workshop):
    error = product.refusal("eval", **workshop.flags("phi3-longrope", seq_len=65))
    assert "--seq-len" in error and "64 positions" in error


@pytest.mark.parametrize("shards", [1, 2])
def test_a_folder_with_only_pickled_weights(workshop, tmp_path, out, shards):
    folder = shutil.copytree(workshop.model(), tmp_path / "model")
    state = oracle.load(folder).state_dict() | {"step": torch.tensor(3)}
    (folder / "model.safetensors").unlink()
    stem = "pytorch_model.bin" if shards == 1 else "pytorch_model-{}.bin"
    files = {name: stem.format(i % shards) for i, name in enumerate(state)}
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, folder / file)
    if shards > 1:
        product.write_json(folder / "pytorch_model.bin.index.json", {"weight_map": files})
    run = workshop.train(out, model=folder, nproc=2)
    trained = oracle.trajectory_of(run)
    assert trained.weights.pop("step") == 3
    oracle.assert_matches(trained, workshop.reference("llama", oracle.Recipe()))
    assert "warning" not in run.log
