"""Weights go from safetensors into partitions and back, exactly and without gathering."""

import json
import shutil

import oracle
import product
import pytest
import tiny
import torch
import transformers
from product import MIB
from safetensors.torch import save_file


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype, name
        assert torch.equal(actual[name].view(torch.uint8), tensor.view(torch.uint8)), name


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("stored", "trained", "stage", "shard_size"),
    [
        ("fp32", "bf16", 3, "20KB"),
        ("bf16", "fp16", 2, "1GB"),
        ("fp16", "bf16", 0, "20KB"),
        ("bf16", "fp32", 3, "1GB"),
    ],
)
def test_a_zero_step_export_is_the_input_in_no_coarser_a_type(
    harness, tmp_path, out, stored, trained, stage, shard_size
):
    model = tiny.make_model("qwen2")
    if trained == "fp16":  # whose subnormal numbers would round the smallest weights
        model.half()
    model.to(oracle.DTYPES[stored])
    model.model.norm.float()  # real files mix types
    model.save_pretrained(tmp_path / "model", max_shard_size=shard_size)
    flags = {"model": tmp_path / "model", "data": harness.data, "dtype": trained, "nproc": 3}
    run = product.train(out, {"zero_optimization": {"stage": stage}}, max_steps=0, **flags)
    finer = min(oracle.DTYPES[stored], oracle.DTYPES[trained], key=lambda t: torch.finfo(t).eps)
    expected = product.read_weights(tmp_path / "model")
    expected = {n: t if t.dtype == torch.float32 else t.to(finer) for n, t in expected.items()}
    assert_same_bits(run.weights, expected)


def test_transformers_loads_the_export(harness, out):
    run = harness.train(out, nproc=2, export_dtype="bf16")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        out / "model", output_loading_info=True
    )
    assert not any(report.values()), report
    assert model.dtype == torch.bfloat16
    assert oracle.mean_loss(model, harness.samples[:36]) < run.column("loss")[0] - 0.1
    for name in ("tokenizer.json", "generation_config.json"):
        assert (out / "model" / name).read_bytes() == (harness.model() / name).read_bytes()


def test_old_files_without_the_base_prefix_keep_their_names(harness, tmp_path, out):
    tiny.make_model("gpt2").config.save_pretrained(tmp_path / "old")
    weights = product.read_weights(harness.model("gpt2"))
    weights = {name.removeprefix("transformer."): tensor for name, tensor in weights.items()}
    extras = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "score.weight": torch.ones(2, 35)}
    save_file(weights | extras, tmp_path / "old" / "model.safetensors")
    run = product.train(out, model=tmp_path / "old", data=harness.data, max_steps=0)
    assert_same_bits(run.weights, weights | {"score.weight": extras["score.weight"]})
    assert "1 tensor that config.json gives no place, such as score.weight" in run.log


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_pass_through_tensors_reach_every_export(harness, tmp_path, out, file):
    base = tmp_path / "base"
    tiny.make_model("llama").config.save_pretrained(base)
    extras = {"mtp.weight": torch.randn(1100, 1000).bfloat16(), "counts": torch.arange(7)}
    extras |= {"flags": torch.tensor([True, False, True]), "scale": torch.tensor([2.5])}
    save = save_file if file.endswith("safetensors") else torch.save
    save(product.read_weights(harness.model()) | extras, base / file)

    def assert_passed_through(folder):
        assert_same_bits(
            {n: t for n, t in product.read_weights(folder).items() if n in extras}, extras
        )

    harness.train(tmp_path / "lora", model=base, max_steps=1, lora_rank=2)
    product.run("consolidate", tmp_path / "lora" / "adapter", tmp_path / "merged", dtype="fp16")
    assert_passed_through(tmp_path / "merged")
    harness.train(out, model=base, max_steps=1, save_steps=1, nproc=3)
    assert_passed_through(out / "model")
    (base / file).unlink()
    product.run("consolidate", out, tmp_path / "whole", max_shard_size="100KB")
    assert_passed_through(tmp_path / "whole")


def with_head(harness, folder, change):
    """A copy of a model whose config says that it is tied."""
    shutil.copytree(harness.model(), folder, dirs_exist_ok=True)
    weights = product.read_weights(folder)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["lm_head.weight"][-1] += change
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.mark.parametrize("change", [0, 0.5])
def test_a_head_in_a_tied_models_files_counts_as_in_transformers(harness, tmp_path, out, change):
    base = with_head(harness, tmp_path / "base", change)
    expected = oracle.train(oracle.load(base), harness.samples, oracle.Recipe())
    assert ("lm_head.weight" in expected.weights) == (change != 0)
    harness.train(out, model=base, nproc=2, max_steps=5, save_steps=5)
    run = harness.train(out, model=base, nproc=2, resume="auto")
    oracle.assert_matches(oracle.trajectory_of(run), expected)
    assert oracle.load(out / "model").config.tie_word_embeddings == (change == 0)


def test_a_checkpoint_that_tied_such_a_head_goes_on_tied(harness, tmp_path, out):
    base = shutil.copytree(harness.model(), tmp_path / "base")
    unbroken = harness.train(tmp_path / "unbroken", lora_rank=2)
    harness.train(out, model=base, lora_rank=2, max_steps=5, save_steps=5)
    with_head(harness, base, 0.5)
    product.run("consolidate", out, tmp_path / "merged")
    assert "lm_head.weight" not in product.read_weights(tmp_path / "merged")
    resumed = harness.train(out, model=base, lora_rank=2, resume="auto")
    assert_same_bits(resumed.weights, unbroken.weights)


def test_a_model_that_is_not_causal_is_refused(harness, tmp_path):
    tiny.make_model("llama", is_causal=False).save_pretrained(tmp_path)
    assert "is_causal" in product.refusal("eval", model=tmp_path, data=harness.data)


def test_rope_settings_as_transformers_4_wrote_them(harness, tmp_path, out):
    folder = tmp_path / "old"
    tiny.make_model("llama3-rope").save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    product.write_json(folder / "config.json", config)
    harness.check(out, "llama3-rope", model=folder)


def test_each_rank_loads_only_its_quarter_of_a_large_model(harness, tmp_path):
    sizes = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 17}
    sizes |= {"vocab_size": 32000, "num_attention_heads": 12, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(**sizes)
    config.save_pretrained(tmp_path / "large")
    with torch.device("meta"):
        shapes = {n: p.shape for n, p in transformers.LlamaForCausalLM(config).named_parameters()}
    weights = {n: torch.full(shape, 0.01, dtype=torch.bfloat16) for n, shape in shapes.items()}
    save_file(weights, tmp_path / "large" / "model.safetensors")
    model_bytes = sum(tensor.nbytes for tensor in weights.values())
    del weights
    assert model_bytes > 1e9

    flags = {"data": harness.data, "nproc": 4, "dtype": "bf16", "max_steps": 0}
    idle = product.usage("train", model=harness.model(), output=tmp_path / "idle", **flags)
    large = product.usage("train", model=tmp_path / "large", output=tmp_path / "out", **flags)
    assert 0.95 < (large.bytes_read - idle.bytes_read) / model_bytes < 1.05
    # Loading touches only bf16 and master weights, 6 of the state's 16 bytes a parameter. So this
    # bound is tighter than a quarter of the state, and a whole model in any process breaks it.
    assert large.peak_rss - idle.peak_rss < 3 * model_bytes / 4 + 256 * MIB
    for folder in ("large", "out/model"):
        (tmp_path / folder / "model.safetensors").unlink()
