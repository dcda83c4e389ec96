"""A 16-bit gradient loses no precision by being accumulated over many terms."""

import gpus
import oracle
import product
import pytest
import tiny
import torch
from matrix import each_value
from product import TP, offloaded

ACCUMULATION_DTYPE = "data_types.grad_accum_dtype"
DEVICES = ["cpu", pytest.param("gpus", marks=gpus.needed)]
# Only a weight whose size is a multiple of 64 is summed in its matmul.
ALIGNED = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
ALIGNED |= {"num_attention_heads": 4, "num_key_value_heads": 2}


class Gradient:
    """Reads the gradient off a step of SGD, and compares it with PyTorch's in fp32."""

    def __init__(self, folder, samples, name="llama-untied-biased", **sizes):
        self.folder, self.runs = folder, 0
        model = tiny.make_model(name, **sizes).bfloat16().float()
        model.save_pretrained(folder / "model")
        oracle.mean_loss(model, samples).backward()
        self.parameters = dict(model.named_parameters())
        self.samples = samples

    def errors(self, repeats, micro_batch, settings=(), dtype="bf16", **flags):
        """The samples are repeated, so the exact gradient stays and no error averages out."""
        self.runs += 1
        samples = self.samples * repeats
        settings = {"optimizer.type": "SGD", "gradient_clipping": 0, **dict(settings)}
        settings = {"train_batch_size": len(samples), "fp16.loss_scale": 256} | settings
        self.run = product.train(
            self.folder / str(self.runs),
            model=self.folder / "model",
            data=product.write_jsonl(self.folder / "data.jsonl", samples),
            set=product.assignments(settings),
            **{"dtype": dtype, "lr": 1, "micro_batch": micro_batch, "no_shuffle": True}
            | {"pass_tokens": 0}
            | flags,
        )
        weights = self.run.weights
        self.gradients = {n: p.detach() - weights[n] for n, p in self.parameters.items()}
        return {
            name: ((self.gradients[name] - p.grad).norm() / p.grad.norm()).item()
            for name, p in self.parameters.items()
        }

    def length_over_the_exact_one(self):
        along = sum((self.gradients[n] * p.grad).sum() for n, p in self.parameters.items())
        return (along / sum(p.grad.square().sum() for p in self.parameters.values())).item()


def samples_of(count, length, vocabulary):
    ids = torch.rand(count, length, generator=torch.Generator().manual_seed(0)) ** 4 * vocabulary
    return [{"input_ids": row} for row in ids.long().tolist()]


def machine(device, ranks):
    return gpus.flags(ranks) if device == "gpus" else {"nproc": ranks}


def assert_no_worse(long, short):
    for name, error in long.items():
        assert error < 1.5 * short[name], name


@each_value(device=["gpus", "cpu"], stage=[1, 3], offload=["none", "cpu"], grid=["1x2", "2x1"])
def test_1024_micro_batches_are_as_exact_as_8(tmp_path, device, stage, offload, grid):
    tp, dp = map(int, grid.split("x"))
    gradient = Gradient(tmp_path, samples_of(8 * dp, 12, tiny.VOCABULARY), num_hidden_layers=1)
    settings = {"zero_optimization.stage": stage, TP: tp} | offloaded(offload)
    short, long = (gradient.errors(n, 1, settings, **machine(device, 2)) for n in (1, 128))
    assert_no_worse(long, short)


@each_value(device=["gpus", "cpu"], name=["llama", "llama-untied-biased"])
def test_1024_tiles_are_as_exact_as_one(tmp_path, device, name):
    gradient = Gradient(tmp_path, samples_of(8, 12, tiny.VOCABULARY), name, num_hidden_layers=1)
    short = gradient.errors(1, 8, **machine(device, 1))
    tiles = {"recompute": True, "pass_tokens": 1024 * 12, "tile_tokens": 12}
    assert_no_worse(gradient.errors(128, 1, **tiles, **machine(device, 1)), short)
    assert gradient.run.column("passes") == [1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("repeats", [4, pytest.param(128, marks=pytest.mark.full)])
def test_a_micro_batch_of_many_chunks_is_as_exact_as_one_of_8(
    tmp_path, monkeypatch, device, repeats
):
    """A large micro-batch adds many terms into the gradients of the head, the embedding's rows, the
    norms and the biases.

    Scaled by a power of two, each token's part is rounded alike, and only the sums differ.
    """
    monkeypatch.setattr(product, "TIMEOUT_S", 1800)
    sizes = {"vocab_size": 32000, "hidden_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    gradient = Gradient(tmp_path, samples_of(64, 64, 32000), **sizes)
    count = len(gradient.samples)
    short, long = (gradient.errors(n, n * count, **machine(device, 1)) for n in (1, repeats))
    assert_no_worse(long, short)


@pytest.mark.gpu
@each_value(
    stage=[0, 2], offload=["none", "cpu"], dtype=["bf16", "fp16"], no_fused_kernels=[False, True]
)
def test_a_sum_in_16_bits_has_no_bias(tmp_path, stage, offload, dtype, no_fused_kernels):
    """Rounded to the nearest, a bf16 sum stops growing, and is a third short."""
    gradient = Gradient(tmp_path, samples_of(8, 12, tiny.VOCABULARY), num_hidden_layers=1)
    settings = {"zero_optimization.stage": stage, ACCUMULATION_DTYPE: dtype} | offloaded(offload)
    errors = gradient.errors(128, 1, settings, dtype, no_fused_kernels=no_fused_kernels)
    assert gradient.length_over_the_exact_one() == pytest.approx(1, abs=0.005)
    assert errors["lm_head.weight"] < (0.06 if dtype == "bf16" else 0.01)
    assert f"accumulated in {dtype}, with stochastic rounding" in gradient.run.log


@gpus.needed
def test_matmuls_round_a_16_bit_sum_no_worse_than_stochastic_rounding(tmp_path):
    """Under recomputation the kernel adds. All terms are equal, which is the worst case for
    rounding to nearest."""
    gradient = Gradient(tmp_path, samples_of(1, 12, tiny.VOCABULARY), **ALIGNED)

    def matrices(repeats, **flags):
        gradient.errors(repeats, 1, {ACCUMULATION_DTYPE: "bf16"}, **gpus.flags(), **flags)
        named = gradient.gradients.items()
        return torch.cat([g.flatten() for name, g in named if name.endswith("proj.weight")])

    exact = matrices(1)
    in_matmul, in_kernel = (matrices(64, recompute=flag) for flag in (False, True))
    assert (in_matmul - exact).norm() < (in_kernel - exact).norm()
    assert in_matmul @ exact / (exact @ exact) == pytest.approx(1, abs=2**-8)  # one rounding


@gpus.needed
@each_value(dtype=["fp32", "bf16"], stage=[0, 1])
def test_a_sum_in_the_matmuls_survives_passes_without_tokens(tmp_path, dtype, stage):
    """Five samples leave some of the two ranks' six passes empty."""
    gradient = Gradient(tmp_path, samples_of(5, 12, tiny.VOCABULARY), **ALIGNED)
    settings = {"zero_optimization.stage": stage, ACCUMULATION_DTYPE: dtype}
    flags = gpus.flags(2) | {"grad_accum": 6}
    one_pass = gradient.errors(1, 5, **gpus.flags())
    assert_no_worse(gradient.errors(1, 1, settings | {"train_batch_size": 12}, **flags), one_pass)


def planned(model, stage=2, settings=(), **flags):
    settings = [f"zero_optimization.stage={stage}", *settings]
    return product.run_json("plan", model=model, dtype="bf16", nproc=2, set=settings, **flags)


@pytest.mark.parametrize("stage", [1, 2])
def test_only_a_step_of_several_micro_batches_pays(harness, out, stage):
    one, several, merged = (
        planned(harness.model(), stage, grad_accum=n, pass_tokens=bound, device="cpu")
        for n, bound in ((1, 0), (3, 0), (3, None))
    )
    assert merged["rank"]["device"]["gradients"] == one["rank"]["device"]["gradients"]
    assert (one["grad_accum_dtype"], several["grad_accum_dtype"]) == ("bf16", "fp32")
    assert several["rank"]["device"]["gradients"] == 2 * one["rank"]["device"]["gradients"]
    run = harness.train(out, recipe=oracle.Recipe(dtype="bf16"), stage=stage, nproc=2, max_steps=1)
    state = sum(
        one["rank"]["device"][part] for part in ("weights", "gradients", "optimizer", "slots")
    )
    assert run.column("peak_memory_bytes")[0] - state < several["rank"]["device"]["gradients"] / 2


@pytest.mark.parametrize("stage", [1, 2])
def test_no_run_is_refused_for_fp32_accumulation(tmp_path, stage):
    """The limit is what a step of one micro-batch needs."""
    tiny.make_model("llama", hidden_size=180, vocab_size=5000).save_pretrained(tmp_path / "model")
    data = product.write_jsonl(tmp_path / "data.jsonl", samples_of(8, 64, 5000))
    flags = {"model": tmp_path / "model", "seq_len": 64, "device": "cpu"}
    limit = planned(stage=stage, **flags)["device_bytes"]
    flags |= {"data": data, "dtype": "bf16", "nproc": 2, "grad_accum": 4, "gpu_memory": limit}
    run = product.train(tmp_path / "out", {"zero_optimization": {"stage": stage}}, **flags)
    assert (
        "not enough memory to accumulate the gradients in fp32" in run.log
        or "free memory for gradient accumulation" in run.log
    )
    explicit = {"set": [f"zero_optimization.stage={stage}", f"{ACCUMULATION_DTYPE}=fp32"]}
    assert "will not fit" in product.refusal(
        "train", output=tmp_path / "x", status=3, **flags, **explicit
    )


def test_many_ranks_reduce_in_fp32(harness):
    def staging(ranks):
        flags = {"model": harness.model(), "dtype": "bf16", "gpu_memory": "80GiB"}
        return product.run_json("plan", nproc=ranks, **flags)["rank"]["device"]["staging"]

    assert staging(32) == 0 < staging(33)
