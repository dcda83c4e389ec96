"""Each family trains, generates and exports as its transformers class does."""

import json
import re
import shutil

import gpus
import oracle
import product
import pytest
import tiny
import torch
from matrix import each_value, quick_ones_of
from product import TP

pytestmark = pytest.mark.gpu

FROM_HOST = {"activation_checkpointing.cpu_checkpointing": True}


@pytest.mark.parametrize("name", tiny.MODELS)
@pytest.mark.parametrize("tensor_size", [pytest.param(1, marks=pytest.mark.full), 2])
def test_training_at_stage_3_and_with_tensor_parallelism(harness, tmp_path, out, name, tensor_size):
    recipe = oracle.BRIEF if tiny.has_experts(name) else oracle.Recipe()
    run = harness.check(out, name, recipe, nproc=2, settings={TP: tensor_size})
    given = product.read_weights(harness.model(name))
    assert run.weights.keys() == given.keys()
    for tensor in filter(re.compile("vision|visual|projector|layer_scalar|e_score").search, given):
        assert torch.equal(run.weights[tensor], given[tensor])

    # transformers reads every tensor of the export, and would write the same files.
    exported, reference = oracle.load(out / "model"), oracle.load(harness.model(name))
    assert type(exported) is type(reference)
    ours = run.weights
    torch.testing.assert_close(
        oracle.saved_weights(exported, tmp_path / "again"), ours, rtol=0, atol=0
    )

    # Each tensor of the files, such as one expert's matrix, is what the trained oracle saves.
    for tensor, trained in harness.reference(name, recipe).weights.items():
        reference.get_parameter(tensor).data.copy_(trained)
    for tensor, expected in oracle.saved_weights(reference, tmp_path / "oracle").items():
        assert (ours[tensor] - expected).norm() <= 0.01 * (expected - given[tensor]).norm(), tensor


LAYOUTS = {
    "three ranks": {"nproc": 3},
    "elementwise": {"nproc": 2, "recompute_level": "elementwise", "stage": 2},
    "tiled": {"nproc": 2, "pass_tokens": 160, "tile_tokens": 40, "settings": FROM_HOST},
    "offloaded": {"nproc": 3, "settings": {TP: 3} | product.offloaded("cpu", "cpu")},
    "reference kernels": {"no_fused_kernels": True, "stage": 0, "grad_accum": 3},
}


NEWER_LAYERS = ["mixtral", "gpt-oss", "qwen3.5-moe", "gemma4", "gemma4-moe"]
NEWER_LAYERS += ["olmo3", "granite", "deepseek-v3", "lfm2", "nemotron-h-moe"]


@each_value(name=NEWER_LAYERS, layout=[*LAYOUTS])
def test_the_newer_layers_on_other_layouts(harness, out, name, layout):
    harness.check(out, name, oracle.BRIEF, stress_streams=product.STRESS, **LAYOUTS[layout])


@each_value(
    name=[
        "qwen3-moe",
        "gpt-oss",
        "multimodal-qwen3.5-moe",
        "gemma4",
        "multimodal-gemma3",
        "nemotron-h-moe",
    ]
)
def test_a_checkpoint_moves_to_another_layout_without_its_base(harness, tmp_path, out, name):
    base = shutil.copytree(harness.model(name), tmp_path / "base")
    product.write_json(base / "preprocessor_config.json", {"size": 8})
    harness.train(out, name, model=base, max_steps=2, save_steps=2, nproc=2, settings={TP: 2})
    moved = base.rename(tmp_path / "moved")
    product.run("consolidate", out, tmp_path / "consolidated")
    consolidated = product.read_weights(tmp_path / "consolidated")
    torch.testing.assert_close(consolidated, product.read_weights(out / "model"), rtol=0, atol=0)
    harness.check(out, name, oracle.BRIEF, model=moved, resume="auto", nproc=3)
    assert json.loads((out / "model" / "preprocessor_config.json").read_text()) == {"size": 8}


@pytest.mark.parametrize("name", ["gemma2", "gemma3"])
def test_bf16_with_recomputation(harness, out, name):
    harness.check(out, name, oracle.FULL_BATCH_BF16, recompute_level="elementwise")


# Without --full, test_published_sizes.py has the others in 16 bits.
@pytest.mark.parametrize(
    "name",
    quick_ones_of(
        ["qwen3.5-moe", "gemma4", "gpt-oss", "deepseek-v3", "nemotron-h", "lfm2"], ["qwen3.5-moe"]
    ),
)
def test_the_newer_layers_in_bf16(harness, tmp_path, name):
    harness.check_four_models(tmp_path, name, oracle.FULL_BATCH_BF16, recompute_level="elementwise")


def test_the_path_of_a_device_without_fused_kernels(harness, out):
    harness.check(out, "gemma2", no_fused_kernels=True, micro_batch=36)


GENERATORS = ["llama-128", "mistral", "gemma2", "gemma3", "gpt-neox", "gptj", "gpt-oss", "gemma4"]
GENERATORS += ["multimodal-mistral3", "multimodal-qwen3.5-moe"]


@pytest.mark.parametrize("name", quick_ones_of(tiny.MODELS, GENERATORS))
def test_generation_goes_past_the_sliding_window(harness, name):
    folder = harness.model(name)
    ours = product.run_json(
        "generate", model=folder, prompt="Low water", max_new_tokens=12, dtype="fp32"
    )
    ids = torch.tensor([ours["prompt_token_ids"] + ours["token_ids"]])
    argmax = oracle.load(folder)(ids).logits[0].argmax(1).tolist()
    assert ours["token_ids"] == argmax[len(ours["prompt_token_ids"]) - 1 : -1]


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
    "gemma4-moe": (["per_layer_config"], {"global_head_dim": 16, "num_global_key_value_heads": 1}),
    "qwen3-moe": (["num_local_experts", "rope_parameters"], {"num_experts": 7}),
    "qwen3.5": (["layer_types"], {"full_attention_interval": 2}),
    "olmo3": (["rope_parameters"], {"rope_scaling": tiny.YARN, "rope_theta": 5e5}),
    "minimax-m2": (["rope_parameters", "partial_rotary_factor"], {"rotary_dim": 4}),
    "lfm2": (["layer_types", "intermediate_size"], {"block_ff_dim": 77}),
    "nemotron-h": (["layers_block_type"], {"hybrid_override_pattern": "M-*M"}),
    "phi3-longrope": (
        ["rope_parameters"],
        {
            "partial_rotary_factor": 0.5,
            "rope_scaling": {"type": "su"}
            | {k: v for k, v in tiny.LONGROPE.items() if isinstance(v, list)},
        },
    ),
}


@pytest.mark.parametrize("name", OLD_CONFIGS)
def test_configs_as_transformers_4_wrote_them(harness, tmp_path, name):
    folder = shutil.copytree(harness.model(name), tmp_path / "model")
    newer, older = OLD_CONFIGS[name]
    config = json.loads((folder / "config.json").read_text())
    product.write_json(
        folder / "config.json", {k: v for k, v in config.items() if k not in newer} | older
    )
    loss = product.run_json("eval", **harness.flags(name, model=folder, dtype="fp32"))["loss"]
    expected = oracle.mean_loss(oracle.load(harness.model(name)), harness.samples).item()
    assert loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("mixtral", {"router_jitter_noise": 0.01}),
        ("mixtral", {"num_experts_per_tok": 6}),
        ("gpt-oss", {"swiglu_limit": 5}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gemma4", {"num_kv_shared_layers": 4}),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 3}}}),
        ("qwen3.5", {"linear_num_key_heads": 4}),
        ("qwen3.5", {"layer_types": ["sliding_attention"] * 3}),
        ("deepseek-v3", {"scoring_func": "softmax"}),
        ("deepseek-v3", {"n_group": 2}),
        ("deepseek-v3", {"topk_group": 1, "num_experts_per_tok": 4}),
        ("nemotron-h", {"n_groups": 4}),
        ("nemotron-h", {"layers_block_type": ["mamba", "conv"]}),
        ("nemotron-h-moe", {"moe_latent_size": 8}),
    ],
)
def test_a_setting_that_would_not_be_honoured_is_named(harness, tmp_path, name, change):
    config = json.loads((harness.model(name) / "config.json").read_text())
    product.write_json(tmp_path / "config.json", config | change)
    assert next(iter(change)) in product.refusal("plan", model=tmp_path)


@pytest.mark.parametrize("machine", [{}, pytest.param(gpus.flags(), marks=gpus.needed)])
def test_longrope_scores_each_sample_as_if_it_were_alone(harness, tmp_path, machine):
    samples = [{"input_ids": list(range(length))} for length in (64, 65, 9, 120)]
    data = product.write_jsonl(tmp_path / "data.jsonl", samples)
    flags = harness.flags("phi3-longrope", data=data, micro_batch=4, **machine)
    model = oracle.load(harness.model("phi3-longrope"))
    counts = [len(sample["input_ids"]) - 1 for sample in samples]
    total = sum(
        n * oracle.mean_loss(model, [s]).item() for n, s in zip(counts, samples, strict=True)
    )
    assert product.run_json("eval", **flags)["loss"] == pytest.approx(total / sum(counts), rel=1e-5)
    assert "256 positions" in product.refusal("eval", seq_len=257, **flags)


def test_longrope_generates_past_its_original_context(harness):
    folder = harness.model("phi3-longrope")
    ours = product.run_json("generate", model=folder, prompt="tide" * 15, max_new_tokens=10)
    model, ids = oracle.load(folder), ours["prompt_token_ids"]
    for token in ours["token_ids"]:
        assert model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax() == token
        ids = [*ids, token]
    assert len(ids) == 70


@pytest.mark.parametrize("shards", [1, 2])
def test_a_folder_with_only_pickled_weights(harness, tmp_path, out, shards):
    folder = shutil.copytree(harness.model(), tmp_path / "model")
    state = oracle.load(folder).state_dict() | {"step": torch.tensor(3)}
    (folder / "model.safetensors").unlink()
    stem = "pytorch_model.bin" if shards == 1 else "pytorch_model-{}.bin"
    files = {name: stem.format(i % shards) for i, name in enumerate(state)}
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, folder / file)
    if shards > 1:
        product.write_json(folder / "pytorch_model.bin.index.json", {"weight_map": files})
    run = harness.train(out, model=folder, nproc=2)
    trained = oracle.trajectory_of(run)
    assert trained.weights.pop("step") == 3
    oracle.assert_matches(trained, harness.reference("llama", oracle.Recipe()))
    assert "warning" not in run.log


@pytest.mark.parametrize("name", quick_ones_of(tiny.MODELS, ["gemma4-moe", "nemotron-h-moe"]))
def test_plan_counts_the_parameters_as_transformers_does(harness, name):
    trained = (p for p in oracle.load(harness.model(name)).parameters() if p.requires_grad)
    plan = product.run_json("plan", model=harness.model(name), device="cpu", seq_len=8)
    assert plan["parameters"] == sum(p.numel() for p in trained)
