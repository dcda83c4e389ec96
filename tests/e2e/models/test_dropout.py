"""Dropout is where transformers and PEFT have it, and does not depend on the layout."""

import math
import statistics

import gpus
import oracle
import product
import pytest
import tiny
import torch
from matrix import each_value
from oracle import Recipe
from product import TP

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

EVERYWHERE = {
    "gpt2": {"attn_pdrop": 0.2, "embd_pdrop": 0.1, "resid_pdrop": 0.15},
    "llama-64": {"attention_dropout": 0.3},
    "gemma2": {"attention_dropout": 0.3, "pad_token_id": None},
}
PLAIN_SGD = {"optimizer": {"type": "SGD"}, "gradient_clipping": 0}


def dropping(folder, name, **rates):
    tiny.make_model(name, **(rates or EVERYWHERE[name])).save_pretrained(folder / "model")
    return folder / "model"


def assert_drawn_alike(ours, model, samples):
    """Compares the distributions of the gradient's norm, which dropout raises."""

    def norm():
        model.zero_grad()
        oracle.mean_loss(model, samples).backward()
        return (
            torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
            .norm()
            .item()
        )

    without = norm()
    model.train()
    torch.manual_seed(0)
    theirs = [norm() for _ in ours]
    bound = 4 * statistics.stdev(theirs) * (2 / len(ours)) ** 0.5
    assert abs(statistics.mean(theirs) - without) > bound
    assert statistics.mean(ours) == pytest.approx(statistics.mean(theirs), abs=bound)
    assert len(set(ours)) == len(ours)


def repeated_step(harness, folder, **flags):
    data = product.write_jsonl(folder / "data.jsonl", harness.samples[:12])
    flags |= {"data": data, "micro_batch": 12, "lr": 0, "max_steps": 30, "dtype": "fp32"}
    return product.train(folder / "out", **flags).column("grad_norm")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("gpt2", "attn_pdrop"),
        ("gpt2", "embd_pdrop"),
        ("gptj", "resid_pdrop"),
        ("gpt-neox", "hidden_dropout"),
        ("llama", "attention_dropout"),
        ("phi3", "resid_pdrop"),
    ],
)
def test_each_rate_acts_as_in_transformers(harness, tmp_path, name, key):
    sharp_attention = {"initializer_range": 0.3} if key.startswith("att") else {}
    model = dropping(tmp_path, name, **{key: 0.7}, **sharp_attention)
    ours = repeated_step(harness, tmp_path, model=model)
    assert_drawn_alike(ours, oracle.load(model), harness.samples[:12])


def random_adapter(harness, folder, rate):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=3, init_lora_weights=False, lora_dropout=rate, target_modules="all-linear"
    )
    model = peft.get_peft_model(oracle.load(harness.model()), config).eval()
    model.save_pretrained(folder / "adapter")
    return model


@pytest.mark.gpu
def test_an_imported_adapters_rate_acts_as_in_peft(harness, tmp_path):
    model = random_adapter(harness, tmp_path, 0.5)
    ours = repeated_step(harness, tmp_path, model=tmp_path / "adapter")
    assert_drawn_alike(ours, model, harness.samples[:12])
    assert peft.PeftConfig.from_pretrained(tmp_path / "out" / "adapter").lora_dropout == 0.5


@pytest.mark.parametrize(
    ("name", "lora"),
    [("gpt2", {}), ("gemma2", {}), ("llama-64", {"lora_rank": 3, "lora_dropout": 0.2})],
)
def test_every_layout_drops_the_same(harness, tmp_path, name, lora):
    flags = {"model": dropping(tmp_path, name), "recipe": Recipe(steps=4), **lora}
    alone = harness.train(tmp_path / "alone", stage=0, **flags)
    expected = oracle.trajectory_of(alone)
    expected.start = harness.train(tmp_path / "start", max_steps=0, **flags).weights
    harness.train(tmp_path / "0", max_steps=2, save_steps=2, **flags)
    layouts = [
        {"nproc": 3, "grad_accum": 3, "resume": "auto", "recompute": True},
        {"nproc": 2, "settings": {TP: 2}, "recompute_level": "elementwise"},
        {"nproc": 2, "settings": {TP: 2}, "no_fused_kernels": True, "grad_accum": 2},
    ]
    for i, layout in enumerate(layouts):
        run = harness.train(tmp_path / str(i), **flags, **layout)
        oracle.assert_matches(oracle.trajectory_of(run), expected)
    other = harness.train(tmp_path / "other", seed=1, **flags)
    assert other.column("loss")[0] != alone.column("loss")[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpus", marks=gpus.needed)])
@each_value(name=["gpt2", "llama-64", "gemma2", "adapter"], recompute=[False, True])
def test_backward_drops_what_forward_did(harness, tmp_path, device, name, recompute):
    """A run's first step drops the same each time, so a small step shows the loss's slope."""
    if name == "adapter":
        random_adapter(harness, tmp_path, 0.5)
    start = tmp_path / "adapter" if name == "adapter" else dropping(tmp_path, name)
    flags = {"data": harness.data, "micro_batch": 8, "max_steps": 1, "recompute": recompute}
    flags |= gpus.flags() if device == "gpus" else {}
    first = product.train(tmp_path / "first", PLAIN_SGD, model=start, lr=1e-4, **flags)
    second = product.train(tmp_path / "second", PLAIN_SGD, model=first.output / start.name, **flags)
    fall = first.column("loss")[0] - second.column("loss")[0]
    assert fall == pytest.approx(1e-4 * first.column("grad_norm")[0] ** 2, rel=0.02)


@gpus.needed
@pytest.mark.parametrize(
    ("name", "head_size", "capability", "dtype", "kernel"),
    [
        ("gpt2", 64, 75, "fp16", "memory-efficient"),
        ("gpt2", 64, 90, "fp32", "memory-efficient"),
        ("gptj", 256, 89, "bf16", "memory-efficient"),
        ("gptj", 256, 120, "bf16", "memory-efficient"),
        ("gptj", 256, 80, "bf16", "flash"),
    ],
)
def test_attention_stays_fused_with_dropout(
    harness, tmp_path, out, name, head_size, capability, dtype, kernel
):
    model = dropping(tmp_path, name, attn_pdrop=0.1, n_embd=2 * head_size, n_head=2)
    flags = harness.flags(name, model=model, dtype=dtype, max_steps=1, set="fp16.loss_scale=1")
    run = product.train(out, **flags, **gpus.flags(capability=capability))
    assert f"attention uses the {kernel} kernel\n" in run.log
    assert math.isfinite(run.column("grad_norm")[0])


@gpus.needed
def test_flash_drops_the_same_on_the_same_layout(harness, tmp_path, out):
    flags = {"model": dropping(tmp_path, "llama-64"), "recipe": Recipe(steps=4, dtype="bf16")}
    flags |= gpus.flags(2)
    unbroken = harness.train(tmp_path / "unbroken", **flags)
    assert "attention uses the flash kernel" in unbroken.log
    harness.train(out, max_steps=2, save_steps=2, recompute=True, **flags)
    assert harness.train(out, resume="auto", **flags).column("loss") == unbroken.column("loss")
    without = harness.train(tmp_path / "without", no_dropout=True, **flags)
    assert without.column("loss")[0] != unbroken.column("loss")[0]


def test_equal_samples_drop_differently(harness, tmp_path):
    flags = {"model": dropping(tmp_path, "gpt2"), "max_steps": 1, "dtype": "fp32"}
    losses = []
    for copies in (1, 2):
        data = product.write_jsonl(tmp_path / "data.jsonl", harness.samples[:1] * copies)
        run = product.train(tmp_path / str(copies), data=data, micro_batch=copies, **flags)
        losses += run.column("loss")
    assert losses[0] != pytest.approx(losses[1], rel=1e-5)


def test_evaluation_and_no_dropout_drop_nothing(harness, tmp_path, out):
    model = dropping(tmp_path, "gpt2")
    harness.check(out, "gpt2", model=model, no_dropout=True)
    run = harness.train(tmp_path / "scored", model=model, max_steps=1, eval_data=harness.data)
    expected = oracle.mean_loss(oracle.load(run.output / "model"), harness.samples).item()
    assert run.column("eval_loss") == pytest.approx([expected], rel=1e-5)
