"""--fp8, on simulated GPUs, is as accurate as row-wise FP8 written in PyTorch."""

import json

import gpus
import oracle
import product
import pytest
import tiny
import torch
from checkpoint.test_resumed_settings import as_if_killed_after
from matrix import quick_ones_of
from product import TP, offloaded
from transformers.pytorch_utils import Conv1D
from zero.test_accumulation import Gradient, samples_of

pytestmark = gpus.needed

STAGE = "zero_optimization.stage"
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
GPT2_SIZES = {"n_embd": 64, "n_head": 4, "n_inner": 96}
SAMPLES = samples_of(4, 13, tiny.VOCABULARY)  # no pass has a multiple of 16 tokens


def rounded(matrix):
    scales = matrix.abs().amax(1, keepdim=True).clamp_min(1e-30) / 448
    return (matrix / scales).to(torch.float8_e4m3fn).float() * scales


class Fp8Matmul(torch.autograd.Function):
    """x times the transposed weight. Each matmul scales its operands along its inner dimension."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return rounded(x) @ rounded(weight).T

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        return rounded(dy) @ rounded(weight.T).T, rounded(dy.T) @ rounded(x.T).T


def in_fp8(module, inputs, _):
    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    y = Fp8Matmul.apply(inputs[0].flatten(0, -2), weight).unflatten(0, inputs[0].shape[:-1])
    return y if module.bias is None else y + module.bias


def error_of(gradients, exact):
    squares = sum((gradients[name] - p.grad).square().sum() for name, p in exact.items())
    return (squares / sum(p.grad.square().sum() for p in exact.values())).sqrt().item()


def pytorchs_gradients(folder):
    model = oracle.load(folder)
    for module in model.base_model.modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            module.register_forward_hook(in_fp8)
    oracle.mean_loss(model, SAMPLES).backward()
    return {name: p.grad for name, p in model.named_parameters()}


# The model, the capability, the ranks, config keys and flags.
CASES = {
    "stage-3": ("llama", 90, 2, {STAGE: 3}, {}),
    "tp-biased": ("llama-untied-biased", 89, 2, {STAGE: 1, TP: 2}, {}),
    "tiles": (
        "llama",
        89,
        1,
        {STAGE: 0},
        {"recompute": True, "pass_tokens": 52, "tile_tokens": 13},
    ),
    "gpt2": ("gpt2", 90, 1, {STAGE: 2} | offloaded("cpu"), {}),
    "tp-fused": ("llama", 100, 2, {STAGE: 3, TP: 2}, {"recompute": True}),
    "elementwise": ("llama", 120, 2, {STAGE: 2}, {"recompute_level": "elementwise"}),
    "reference": ("llama", 90, 1, {STAGE: 3} | offloaded("cpu", "cpu"), {"no_fused_kernels": True}),
}


@pytest.mark.parametrize("case", quick_ones_of(CASES, ["stage-3", "tp-biased", "tiles", "gpt2"]))
def test_the_gradient_is_as_accurate_as_pytorchs_fp8(tmp_path, case):
    name, capability, ranks, settings, flags = CASES[case]
    gradient = Gradient(tmp_path, SAMPLES, name, **(GPT2_SIZES if name == "gpt2" else SIZES))
    machine = gpus.flags(ranks, capability=capability)
    errors = gradient.errors(1, 1, settings, fp8=True, **machine, **flags)
    assert "warning" not in gradient.run.log
    theirs = error_of(pytorchs_gradients(tmp_path / "model"), gradient.parameters)
    # bf16 alone has a tenth of the error.
    assert 0.6 * theirs < error_of(gradient.gradients, gradient.parameters) < 1.3 * theirs
    assert all(error < 3 * theirs for name, error in errors.items() if "k_proj.bias" not in name)


@pytest.fixture(scope="module")
def aligned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("aligned")
    tiny.make_model("llama", **SIZES).bfloat16().save_pretrained(folder / "model")
    data = product.write_jsonl(folder / "data.jsonl", SAMPLES)
    return {"model": folder / "model", "data": data, "dtype": "bf16"}


@pytest.mark.parametrize("base", quick_ones_of([None, "nf4"], [None]))
def test_adapters_train_on_a_base_in_fp8(tmp_path, aligned, base):
    flags = aligned | gpus.flags(capability=90) | {"lora_rank": 4, "quantize_base": base}
    flags |= {"micro_batch": 4, "lr": 1, "max_steps": 1, "set": "optimizer.type=SGD"}

    def b_matrices(fp8):
        weights = product.train(tmp_path / str(fp8), fp8=fp8, **flags).weights
        return torch.cat([w.flatten() for name, w in weights.items() if "lora_B" in name])

    exact = b_matrices(False)
    assert 0.02 < (b_matrices(True) - exact).norm() / exact.norm() < 0.25


def test_a_resume_stays_in_fp8_and_evaluation_in_bf16(tmp_path, aligned):
    machine = gpus.flags(capability=90)
    flags = aligned | {"eval_data": aligned["data"], "max_steps": 2, "save_steps": 1}
    unbroken = product.train(tmp_path / "unbroken", fp8=True, **flags, **machine)
    assert json.loads((unbroken.output / "config.json").read_text())["zerotrain"]["fp8"]
    exported = aligned | {"model": unbroken.output / "model"}
    loss = product.run_json("eval", **exported, **machine)["loss"]
    assert unbroken.metrics[-1]["eval_loss"] == pytest.approx(loss, rel=1e-4)

    out = as_if_killed_after(1, unbroken, tmp_path / "resumed")
    assert "has no FP8" in product.refusal("train", output=out, resume="auto", device="cpu")
    resumed = product.train(out, resume="auto", **machine)
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)

    out = as_if_killed_after(1, unbroken, tmp_path / "moved")
    assert (
        "FP8" not in product.train(out, resume="auto", device="cpu", set="zerotrain.fp8=false").log
    )


def test_it_is_refused_where_it_cannot_work(harness, aligned, out):
    old_gpu = gpus.flags(capability=86)
    assert "capability 8.9" in product.refusal("train", output=out, fp8=True, **aligned, **old_gpu)
    flags = {"model": aligned["model"], "dtype": "bf16", "gpu_memory": "80GiB", "fp8": True}
    assert "--dtype bf16" in product.refusal("plan", **flags | {"dtype": "fp16"})
    assert "multiples of 16" in product.refusal("plan", **flags | {"model": harness.model()})
    assert "log-probabilities" in product.refusal("plan", objective="dpo", **flags)


def test_it_names_what_stays_in_bf16(tmp_path):
    tiny.make_model("llama", **SIZES | {"intermediate_size": 100}).save_pretrained(tmp_path)
    done = product.run("plan", model=tmp_path, dtype="bf16", gpu_memory="80GiB", fp8=True)
    assert "--fp8 applies to 39% of the layers' weights" in done.stderr
