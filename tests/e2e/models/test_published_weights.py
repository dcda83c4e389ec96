"""Published models, from the hub, score, train and generate as they do in transformers."""

import json
import math

import gpus
import huggingface_hub
import oracle
import product
import pytest
import torch
import transformers

pytestmark = pytest.mark.xdist_group("published")

FILES = ["*.json", "*.txt", "model.safetensors"]
SMOL, PYTHIA, GPT2 = "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m", "distilbert/distilgpt2"


@pytest.fixture
def model(request):
    try:
        return huggingface_hub.snapshot_download(request.param, allow_patterns=FILES)
    except OSError as error:
        pytest.skip(f"{request.param} cannot be downloaded: {error}")


@pytest.fixture
def samples(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    lines = (product.ROOT / "examples/demo/train.jsonl").read_text().splitlines()
    rows = (tokenizer(json.loads(line)["text"]).input_ids for line in lines)
    return [{"input_ids": ids[:n]} for ids, n in zip(rows, (40, 17, 9, 24), strict=False)]


def train(harness, folder, model, samples, recipe):
    flags = {"model": model, "data": product.write_jsonl(folder / "data.jsonl", samples)}
    run = harness.train(
        folder / "out", recipe=recipe, no_dropout=True, export_dtype="fp32", **flags
    )
    exported = oracle.load(run.output / "model").named_parameters()
    weights = {name: tensor.detach() for name, tensor in exported}
    return oracle.Trajectory(run.column("loss"), run.column("grad_norm"), weights=weights)


@pytest.mark.parametrize("model", [SMOL, pytest.param(GPT2, marks=pytest.mark.full)], indirect=True)
def test_training(harness, tmp_path, model, samples):
    recipe = oracle.Recipe(steps=2, batch=2, lr=1e-5, clip=1)
    ours = train(harness, tmp_path, model, samples, recipe)
    oracle.assert_matches(ours, oracle.train(oracle.load(model), samples, recipe))


@pytest.mark.parametrize("model", [PYTHIA], indirect=True)
def test_the_gradient_of_a_model_that_is_sensitive_to_rounding(harness, tmp_path, model, samples):
    """In fp32, transformers' own two kinds of attention give gradient norms that differ by 0.2%. So
    all are measured against fp64. One step of plain SGD subtracts the gradient from the weights."""
    recipe = oracle.Recipe(steps=1, batch=4, optimizer="SGD", lr=1, weight_decay=0, clip=1e9)
    ours = train(harness, tmp_path, model, samples, recipe)

    def step(dtype, attention):
        loaded = oracle.load(model, dtype)
        loaded.set_attn_implementation(attention)
        loss = oracle.mean_loss(loaded, samples)
        loss.backward()
        return loss.item(), {name: p.detach() - p.grad for name, p in loaded.named_parameters()}

    loss, exact = step(torch.float64, "sdpa")

    def error(weights):
        return math.hypot(*((weights[name] - w).norm().item() for name, w in exact.items()))

    assert ours.losses == pytest.approx([loss], rel=1e-4)
    assert error(ours.weights) <= 3 * max(
        error(step(torch.float32, a)[1]) for a in ("sdpa", "eager")
    )


@pytest.mark.full
@gpus.needed
@pytest.mark.parametrize("model", [SMOL], indirect=True)
def test_the_demo_ends_as_well_in_fp8(tmp_path, monkeypatch, model):
    """The demo overfits, so rounding alone moves one run's held-out loss by about 1%."""
    monkeypatch.setattr(product, "TIMEOUT_S", 3600)
    demo = product.ROOT / "examples/demo"
    flags = {"model": model, "data": demo / "train.jsonl", "eval_data": demo / "held-out.jsonl"}
    flags |= {"micro_batch": 4, "warmup_steps": 2, "lr": 2e-4, "epochs": 2, "no_export": True}
    flags |= {"no_fused_kernels": True, **gpus.flags(capability=90)}

    def held_out_loss(fp8, seed):
        out, config = tmp_path / f"{fp8}-{seed}", product.ROOT / "configs/zero3.json"
        return product.train(out, config, fp8=fp8, seed=seed, **flags).metrics[-1]["eval_loss"]

    in_fp8, in_bf16 = ([held_out_loss(fp8, seed) for seed in (None, 1, 2)] for fp8 in (True, False))
    print(f"{in_fp8} in FP8, {in_bf16} in bf16")
    assert in_fp8 != in_bf16 and sum(in_fp8) == pytest.approx(sum(in_bf16), rel=0.01)


@pytest.mark.parametrize("model", [SMOL, PYTHIA, GPT2], indirect=True)
def test_generation(model):
    prompt = "The keeper climbed the stairs at dusk, and"
    ours = product.run_json("generate", model=model, prompt=prompt, max_new_tokens=12, dtype="fp32")
    ids = transformers.AutoTokenizer.from_pretrained(model)(prompt).input_ids
    theirs = oracle.load(model).generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)
    assert ours["prompt_token_ids"] + ours["token_ids"] == theirs[0].tolist()
