"""Training part of a model: LoRA against PEFT, a 4-bit base against bitsandbytes, and --freeze."""

import functools
import json
import re
import shutil
import subprocess
from dataclasses import replace

import gpus
import oracle
import product
import pytest
import tiny
import torch
import transformers
from matrix import each_value, most_pairs, quick_ones_of
from oracle import Recipe
from product import STRESS, TP, offloaded
from safetensors.torch import load_file

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module", autouse=True)
def without_compilation():
    """bitsandbytes would compile its functions again for every shape."""
    with torch.compiler.set_stance("force_eager"):
        yield


def in_4_bits(model):
    """The values that bitsandbytes' layers would compute with."""
    bitsandbytes = pytest.importorskip("bitsandbytes.functional")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.dim() > 1 and re.search(r"\.\d+\.(?!mlp\.gate\.)", name):
                # With AVX-512, bitsandbytes misplaces the scales of blocks that span two rows.
                row = weight.view(1, -1)
                codes, state = bitsandbytes.quantize_4bit(row, blocksize=64, quant_type="nf4")
                weight.copy_(bitsandbytes.dequantize_4bit(codes, state).view(weight.shape))
    return model


def with_adapter(base, adapter, quantized=False):
    model = oracle.load(base)
    model = in_4_bits(model) if quantized else model
    return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True).eval()


def peft_trajectory(harness, base, adapter, quantized=False, recipe=None):
    model = with_adapter(base, adapter, quantized)
    result = oracle.train(model, harness.samples, recipe or Recipe())
    for tensors in ("start", "weights"):
        named = getattr(result, tensors).items()
        setattr(result, tensors, {name.replace(".default", ""): tensor for name, tensor in named})
    return result


@pytest.fixture(scope="module")
def pefts(harness, tmp_path_factory):
    """An adapter that PEFT made, with both matrices random, and what PEFT trains from it."""

    @functools.cache
    def make(name, quantized=False):
        torch.manual_seed(0)
        settings = {"r": 3, "lora_alpha": 2, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
        config = peft.LoraConfig(target_modules="all-linear", **settings)
        folder = tmp_path_factory.mktemp("adapter")
        peft.get_peft_model(oracle.load(harness.model(name)), config).save_pretrained(folder)
        return folder, peft_trajectory(harness, harness.model(name), folder, quantized)

    return make


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["qwen3", "mistral", "phi3", "gemma2", "gemma3", "gpt-neox", "gptj"]
)
def test_each_family_takes_an_adapter_under_tensor_parallelism(harness, pefts, out, name):
    adapter, expected = pefts(name)
    run = harness.train(out, name, adapter=adapter, nproc=2, settings={TP: 2})
    oracle.assert_matches(oracle.trajectory_of(run), expected)


@pytest.mark.gpu
@most_pairs(
    name=["llama", "gpt2"],
    stage=[0, 1, 2, 3],
    grid=["1x1", "1x3", "2x2", "4x1"],
    base=["plain", "nf4"],
    offload=["none", "cpu", "nvme"],
)
def test_training_matches_peft(harness, pefts, out, name, stage, grid, base, offload):
    """These sizes put the shards' boundaries inside quantisation blocks, and even inside bytes."""
    adapter, expected = pefts(name, base == "nf4")
    tp, dp = map(int, grid.split("x"))
    flags = {"nproc": tp * dp, "stress_streams": STRESS, "quantize_base": base == "nf4" and base}
    settings = {TP: tp} | offloaded(offload, offload)
    run = harness.train(out, name, stage=stage, settings=settings, adapter=adapter, **flags)
    oracle.assert_matches(oracle.trajectory_of(run), expected)


@pytest.mark.gpu
@each_value(name=["llama", "llama-untied-biased"], ranks=[1, 2], device=["cpu", "gpus"])
def test_a_base_that_just_misses_keeps_a_part_in_ram(harness, tmp_path, out, name, ranks, device):
    sizes = {"num_hidden_layers": 8, "vocab_size": 200}
    tiny.make_model(name, **sizes).save_pretrained(tmp_path / "model")
    flags = {"model": tmp_path / "model", "lora_rank": 3, "quantize_base": "nf4", "stage": 2}
    flags |= {"recompute": True, "seq_len": 32, "micro_batch": 1, "pass_tokens": 0}
    flags |= gpus.flags(ranks) if device == "gpus" else {"nproc": ranks, "stress_streams": STRESS}
    recipe = Recipe(steps=3, batch=2)
    whole = harness.train(tmp_path / "whole", recipe=recipe, **flags)
    keys = ("model", "lora_rank", "quantize_base", "stage", "recompute", "seq_len", "nproc")
    planned = {key: flags[key] for key in keys} | {"dtype": "fp32", "head_rows": 1 << 20}
    planned |= {"gpu_memory": "1TiB"} if device == "gpus" else {"device": "cpu"}
    least = product.run_json("plan", grad_accum=2 // ranks, pass_tokens=0, **planned)[
        "device_bytes"
    ]
    run = harness.train(out, recipe=recipe, gpu_memory=least - 12_000, **flags)
    assert "stay in RAM" in run.log and "stay in RAM" not in whole.log
    torch.testing.assert_close(run.weights, whole.weights, rtol=0, atol=0)


@pytest.mark.parametrize("level", ["elementwise", "block"])
def test_with_recomputation(harness, pefts, out, level):
    adapter, expected = pefts("qwen2")
    run = harness.train(out, "qwen2", nproc=2, adapter=adapter, recompute_level=level)
    oracle.assert_matches(oracle.trajectory_of(run), expected)


@pytest.mark.parametrize(
    ("name", "flags", "modules"),
    [
        ("llama", {}, 21),
        ("llama", {"lora_targets": "q_proj,v_proj", "lora_alpha": 1.5}, 6),
        ("llama", {"lora_targets": ["up_proj", "1.self_attn.o_proj"], "freeze": r"layers\.0\."}, 3),
        ("gpt2", {"lora_targets": "attn.c_proj"}, 2),
    ],
)
def test_a_fresh_adapter_is_one_that_peft_trains_alike(
    harness, tmp_path, out, name, flags, modules
):
    flags = {"lora_rank": 4, **flags}
    start = harness.train(tmp_path / "start", name, max_steps=0, **flags)
    assert len(start.weights) == 2 * modules
    assert not (start.output / "model").exists()
    for tensor_name, tensor in start.weights.items():
        bound = 0 if "lora_B" in tensor_name else tensor.shape[1] ** -0.5  # as PEFT draws them
        assert 0.8 * bound <= tensor.abs().max() <= bound

    expected = peft_trajectory(harness, harness.model(name), start.output / "adapter")
    run = harness.train(out, name, nproc=4, settings={TP: 2}, **flags)
    oracle.assert_matches(oracle.trajectory_of(run), expected)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_peft_and_the_merged_model_give_our_results(harness, tmp_path, out, name):
    harness.train(out, name, lora_rank=4, nproc=2, save_steps=10)
    checkpoint, adapter = out / "checkpoints" / "step-10", out / "adapter"
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(adapter).eval()
    ids = torch.tensor([harness.samples[0]["input_ids"]])
    logits = loaded(ids).logits
    assert (logits - oracle.load(harness.model(name))(ids).logits).abs().max() > 0.1

    expected = oracle.mean_loss(loaded, harness.samples).item()
    for source in (adapter, checkpoint):
        ours = product.run_json("eval", model=source, data=harness.data, dtype="fp32", nproc=2)
        assert ours["loss"] == pytest.approx(expected, rel=1e-5)
        product.run("consolidate", source, tmp_path / source.name)
        torch.testing.assert_close(oracle.load(tmp_path / source.name)(ids).logits, logits)
    greedy = loaded.generate(torch.tensor([[40, 41]]), max_new_tokens=5, do_sample=False)
    generated = product.run_json(
        "generate", model=adapter, prompt="GH", max_new_tokens=5, dtype="fp32"
    )
    assert generated["prompt_token_ids"] + generated["token_ids"] == greedy[0].tolist()

    product.run("consolidate", checkpoint, tmp_path / "alone", adapter_only=True)
    config = "adapter_config.json"
    assert (tmp_path / "alone" / config).read_bytes() == (adapter / config).read_bytes()
    torch.testing.assert_close(
        product.read_weights(tmp_path / "alone"), product.read_weights(adapter), rtol=0, atol=0
    )


NEWER = [
    name
    for name in tiny.MODELS
    if tiny.has_experts(name) or re.search("multimodal|3.5|a4|[lmo]3$|granite|lfm|nemotron", name)
]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    quick_ones_of(
        NEWER,
        [
            "qwen3-moe",
            "gpt-oss",
            "gemma4",
            "multimodal-gemma3",
            "multimodal-qwen3.5-moe",
            "deepseek-v3",
            "nemotron-h-moe",
        ],
    ),
)
def test_the_newer_families_adapters_are_pefts(harness, tmp_path, out, name, recwarn):
    flags = {"lora_rank": 3, "recipe": oracle.BRIEF}
    start = harness.train(tmp_path / "start", name, max_steps=1, **flags).output / "adapter"
    expected = peft_trajectory(harness, harness.model(name), start, recipe=oracle.BRIEF)
    assert not [warning for warning in recwarn if "missing" in str(warning.message).lower()]
    assert any("experts" in tensor for tensor in expected.weights) == tiny.has_experts(name)
    run = harness.train(out, name, oracle.BRIEF, adapter=start, nproc=2, settings={TP: 2})
    oracle.assert_matches(oracle.trajectory_of(run), expected)

    product.run("consolidate", out / "adapter", tmp_path / "merged")
    ids = torch.tensor([harness.samples[0]["input_ids"]])
    logits = with_adapter(harness.model(name), out / "adapter")(input_ids=ids).logits
    merged = oracle.load(tmp_path / "merged")(input_ids=ids).logits
    torch.testing.assert_close(merged, logits, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "tensors", [["gate_up_proj"], ["down_proj"], ["gate_up_proj", "down_proj"]]
)
def test_pefts_adapters_of_experts_on_a_4_bit_base(harness, tmp_path, out, tensors):
    torch.manual_seed(0)
    base, targets = harness.model("mixtral"), [f"mlp.experts.{tensor}" for tensor in tensors]
    settings = {"r": 2, "lora_alpha": 1, "init_lora_weights": False, "target_modules": ["q_proj"]}
    config = peft.LoraConfig(target_parameters=targets, **settings)
    peft.get_peft_model(oracle.load(base), config).save_pretrained(tmp_path / "adapter")
    expected = peft_trajectory(harness, base, tmp_path / "adapter", True, oracle.BRIEF)
    flags = {"adapter": tmp_path / "adapter", "quantize_base": "nf4", "nproc": 3}
    run = harness.train(out, "mixtral", oracle.BRIEF, **flags)
    oracle.assert_matches(oracle.trajectory_of(run), expected)


@gpus.needed
@gpus.cutlass_needed
@pytest.mark.parametrize(
    ("name", "dtype", "capability"),
    [
        ("mixtral", "bf16", 89),
        pytest.param("gpt-oss", "fp16", 80, marks=pytest.mark.full),
        pytest.param("mixtral", "bf16", 90, marks=pytest.mark.full),
    ],
)
def test_adapters_in_a_gpus_grouped_matmul(harness, tmp_path, out, name, dtype, capability):
    """Every token goes to every expert, so 16-bit rounding cannot change the routing."""
    base, adapter = tmp_path / "model", tmp_path / "adapter"
    sizes = tiny.ALIGNED | {"intermediate_size": 32, "num_experts_per_tok": 5}
    tiny.make_model(name, **sizes).save_pretrained(base)
    torch.manual_seed(0)
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    settings = {"r": 4, "lora_alpha": 1, "init_lora_weights": False, "target_modules": []}
    config = peft.LoraConfig(target_parameters=targets, **settings)
    peft.get_peft_model(oracle.load(base), config).save_pretrained(adapter)
    quantized = name == "mixtral"
    exact = replace(oracle.FULL_BATCH_BF16, dtype="fp32", steps=4)
    recipe = replace(exact, dtype=dtype, loss_scale=256 if dtype == "fp16" else 1)
    flags = {"model": base, "adapter": adapter, "recompute": True}
    flags |= {"quantize_base": "nf4"} if quantized else {}
    run = harness.train(out, recipe=recipe, **flags, **gpus.flags(capability=capability))
    assert "in one launch" in run.log
    expected = (peft_trajectory(harness, base, adapter, quantized, r) for r in (recipe, exact))
    oracle.assert_as_accurate(oracle.trajectory_of(run), *expected)


def test_pefts_usual_adapter_of_an_moe_model(harness, tmp_path, out):
    name = "qwen3-moe"
    torch.manual_seed(0)
    names = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=names)
    peft.get_peft_model(oracle.load(harness.model(name)), config).save_pretrained(
        tmp_path / "usual"
    )
    assert json.loads((tmp_path / "usual/adapter_config.json").read_text())["rank_pattern"]
    expected = peft_trajectory(
        harness, harness.model(name), tmp_path / "usual", recipe=oracle.BRIEF
    )
    run = harness.train(out, name, oracle.BRIEF, adapter=tmp_path / "usual", eval_data=harness.data)
    oracle.assert_matches(oracle.trajectory_of(run), expected)
    loss = oracle.mean_loss(with_adapter(harness.model(name), out / "adapter"), harness.samples)
    assert loss.item() == pytest.approx(run.metrics[-1]["eval_loss"], rel=1e-4)


def test_a_multimodal_checkpoint_and_its_language_model_alone(harness, tmp_path, out):
    base = harness.model("multimodal-qwen3.5-moe")
    flags = {"lora_rank": 2, "modules_to_save": "lm_head,norm", "eval_data": harness.data}
    run = harness.train(out, "multimodal-qwen3.5-moe", oracle.BRIEF, **flags)
    loss = oracle.mean_loss(with_adapter(base, out / "adapter"), harness.samples)
    assert loss.item() == pytest.approx(run.metrics[-1]["eval_loss"], rel=1e-4)

    alone = transformers.AutoModelForCausalLM.from_pretrained
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj"])
    adapted = peft.get_peft_model(alone(base, experts_implementation="eager"), config).eval()
    adapted.save_pretrained(tmp_path / "alone")
    result = product.run_json(
        "eval", model=base, adapter=tmp_path / "alone", data=harness.data, dtype="fp32"
    )
    assert result["loss"] == pytest.approx(
        oracle.mean_loss(adapted, harness.samples).item(), rel=1e-4
    )

    product.run("consolidate", out / "adapter", tmp_path / "merged", dtype="fp16")
    assert (
        json.loads((tmp_path / "merged/config.json").read_text())["text_config"]["dtype"]
        == "float16"
    )


def test_the_experts_go_by_the_names_in_the_files_too(harness, out):
    flags = {"lora_rank": 2, "max_steps": 0}
    run = harness.train(out, "mixtral", lora_targets="w1,w3", **flags)
    assert {tensor.shape for tensor in run.weights.values()} == {(10, 54), (58, 10)}
    flags = harness.flags("mixtral", output=out, overwrite=True, **flags)
    assert "w1 and w3 share" in product.refusal("train", lora_targets="w1", **flags)
    assert "--lora-dropout" in product.refusal("train", lora_dropout=0.1, **flags)


def test_a_checkpoint_holds_only_the_adapter_and_knows_its_base(harness, tmp_path, out):
    base = shutil.copytree(harness.model(), tmp_path / "base")
    flags = {"lora_rank": 4, "quantize_base": "nf4", "nproc": 2}
    unbroken = harness.train(tmp_path / "unbroken", **flags)
    harness.train(out, model=base, max_steps=4, save_steps=4, **flags)
    saved = [t for f in out.glob("checkpoints/*/*.safetensors") for t in load_file(f).values()]
    assert sum(t.numel() for t in saved) == 3 * sum(t.numel() for t in unbroken.weights.values())

    moved = base.rename(tmp_path / "moved")
    assert "--model" in product.refusal("consolidate", out, tmp_path / "merged")
    product.run("consolidate", out, tmp_path / "merged", model=moved)
    tiny.make_model("llama", seed=1).save_pretrained(tmp_path / "other")
    assert "another model" in product.refusal(
        "consolidate", out, tmp_path / "x", model=tmp_path / "other"
    )
    again = harness.flags(output=out, resume="auto", no_shuffle=True, **flags)
    assert "another model" in product.refusal("train", **again | {"model": tmp_path / "other"})
    assert "lora_alpha" in product.refusal("train", **again, lora_alpha=1)
    assert "other parts" in product.refusal("train", **again | {"lora_rank": 2})

    resumed = harness.train(out, model=moved, resume="auto", **flags)
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)


def test_the_codes_are_those_of_bitsandbytes():
    torch.manual_seed(0)
    values = torch.cat([torch.randn(64 * 500), torch.zeros(64), 1e-3 * torch.rand(64 * 9 + 22)])
    text = " ".join(map(repr, values.tolist()))
    done = subprocess.run([product.BIN / "print_nf4"], input=text, capture_output=True, text=True)
    codes, scales = (torch.tensor([*map(float, line.split())]) for line in done.stdout.splitlines())
    bitsandbytes = pytest.importorskip("bitsandbytes.functional")
    packed, state = bitsandbytes.quantize_4bit(values, blocksize=64, quant_type="nf4")
    assert torch.equal(codes, torch.cat([packed >> 4, packed & 15], 1).flatten().float())
    torch.testing.assert_close(scales, state.absmax, rtol=0, atol=1e-37)


@pytest.mark.gpu
def test_a_4_bit_base_is_partitioned_in_4_bits(harness, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 80}
    model = tiny.make_model("llama", num_attention_heads=2, num_key_value_heads=2, **sizes)
    model.save_pretrained(tmp_path / "model")
    data = product.write_jsonl(tmp_path / "data.jsonl", harness.samples[:2])
    flags = {"model": tmp_path / "model", "data": data, "nproc": 2, "dtype": "fp32"}
    plain, quantized = (product.run_json("eval", quantize_base=q, **flags) for q in (None, "nf4"))
    per_parameter = [
        2 * r["peak_memory_bytes"] / model.num_parameters() for r in (plain, quantized)
    ]
    assert per_parameter == pytest.approx([4, 4.5 / 8], abs=0.35)
    expected = oracle.mean_loss(in_4_bits(model), harness.samples[:2]).item()
    assert quantized["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.gpu
@each_value(
    pattern=[r"embed|layers\.0\.", r"k_proj|gate_proj.weight|q_proj.bias|norm|lm_head"],
    stage=[1, 3],
    tp=[1, 4],
    offload=["none", "cpu"],
)
def test_freezing_matches_pytorch(harness, tmp_path, out, pattern, stage, tp, offload):
    name = "llama-untied-biased"
    model = oracle.load(harness.model(name))
    frozen = {
        n: p.requires_grad_(False) for n, p in model.named_parameters() if re.search(pattern, n)
    }
    expected = oracle.train(model, harness.samples, Recipe())

    options = {"stage": stage, "nproc": max(tp, 2), "freeze": pattern, "save_steps": 5}
    options |= {"settings": {TP: tp} | offloaded(offload, offload), "stress_streams": STRESS}
    harness.train(out, name, max_steps=5, **options)
    run = harness.train(out, name, resume="auto", **options)
    ours = oracle.trajectory_of(run)
    torch.testing.assert_close({n: ours.weights.pop(n) for n in frozen}, frozen, rtol=0, atol=0)
    oracle.assert_matches(ours, expected)

    trained = sum(weight.numel() for weight in expected.weights.values())
    assert product.run_json("inspect", out)["parameters"] == trained
    product.run("consolidate", out, tmp_path / "merged")
    torch.testing.assert_close(
        product.read_weights(tmp_path / "merged"), run.weights, rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"freeze": "encoder"}, ["encoder", "matches no tensor"]),
        ({"freeze": "."}, ["nothing to train"]),
        ({"freeze": "("}, ["--freeze"]),
        ({"lora_rank": 2, "lora_targets": "lm_head"}, ["lm_head", "q_proj"]),
        ({"lora_alpha": 2}, ["--lora-rank"]),
        ({"lora_dropout": 0.1}, ["--lora-rank"]),
        ({"lora_rank": 2, "lora_dropout": 1}, ["--lora-dropout", "below 1"]),
        ({"lora_rank": 2, "modules_to_save": "lm_hed"}, ["lm_hed", "no module"]),
        ({"lora_rank": 2, "modules_to_save": "norm", "freeze": "norm"}, ["--freeze", "keep one"]),
        ({"lora_rank": 2, "trainable_tokens": 131}, ["--trainable-tokens", "below 131"]),
        ({"lora_rank": 0}, ["--lora-rank", "at least 1"]),
        ({"quantize_base": "nf4"}, ["--lora-rank"]),
        ({"quantize_base": "int8", "lora_rank": 2}, ["int8", "nf4"]),
        ({"lora_rank": 2, "from_scratch": True}, ["--from-scratch"]),
        ({"adapter": "."}, ["adapter_config.json"]),
    ],
)
def test_a_setting_without_effect_is_refused(harness, out, flags, words):
    error = product.refusal("train", **harness.flags(output=out, **flags))
    assert all(word in error for word in words), error


def test_an_adapter_that_we_would_misread_is_refused(harness, pefts, tmp_path):
    adapter = shutil.copytree(pefts("llama")[0], tmp_path / "adapter")
    assert "does not fit" in product.refusal("eval", **harness.flags("qwen2", adapter=adapter))
    config = json.loads((adapter / "adapter_config.json").read_text())
    for key, value in {"alpha_pattern": {"q_proj": 1}, "init_lora_weights": "pissa"}.items():
        product.write_json(adapter / "adapter_config.json", config | {key: value})
        assert key in product.refusal("eval", **harness.flags(adapter=adapter))


def test_an_adapter_beside_its_base_is_applied(harness, pefts, tmp_path):
    both = shutil.copytree(harness.model(), tmp_path / "both")
    shutil.copytree(pefts("llama")[0], both, dirs_exist_ok=True)
    model = with_adapter(harness.model(), pefts("llama")[0])
    ours = product.run_json("eval", model=both, data=harness.data, dtype="fp32")["loss"]
    assert ours == pytest.approx(oracle.mean_loss(model, harness.samples).item(), rel=1e-5)
