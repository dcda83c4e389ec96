"""Every layout must train the model that one plain PyTorch process trains."""

import product
import pytest
import tiny
import torch
import transformers
from matrix import each_value, most_pairs, pairwise
from oracle import Recipe

pytestmark = pytest.mark.gpu

STAGES = [0, 1, 2, 3]
STRESS = [None] if product.ON_GPU else [None, product.STRESS]


def recipe_in(dtype):
    return Recipe(dtype=dtype, loss_scale=256 if dtype == "fp16" else 1)


def test_the_recipe_clips_at_every_step(harness):
    assert min(harness.reference("llama", Recipe()).norms) > Recipe().clip


@pairwise(stage=STAGES, ranks=[1, 2, 3, 4], accumulation=[1, 3], stress=STRESS)
def test_fp32(harness, out, stage, ranks, accumulation, stress):
    harness.check(out, stage=stage, nproc=ranks, grad_accum=accumulation, stress_streams=stress)


@most_pairs(
    dtype=["bf16", "fp16"], stage=STAGES, ranks=[1, 2, 3, 4], accumulation=[1, 3], stress=STRESS
)
def test_16_bits(harness, tmp_path, dtype, stage, ranks, accumulation, stress):
    harness.check_four_models(
        tmp_path,
        "llama",
        recipe=recipe_in(dtype),
        stage=stage,
        nproc=ranks,
        grad_accum=accumulation,
        stress_streams=stress,
    )


@each_value(dtype=["bf16", "fp16", "fp32"], head_size=[128, 64])
def test_real_head_sizes(harness, out, dtype, head_size):
    run = harness.check(out, f"llama-{head_size}", recipe_in(dtype))
    if product.ON_GPU:
        has_flash = dtype != "fp32" and torch.cuda.get_device_capability() >= (8, 0)
        assert (
            f"attention uses the {'flash' if has_flash else 'memory-efficient'} kernel" in run.log
        )
    assert "warning" not in run.log


@most_pairs(
    dtype=["fp32", "bf16", "fp16"],
    wire=["fp32", "bf16", "fp16"],
    stage=[2, 3],
    bucket=[1000, 5e8],
)
def test_parameters_larger_than_a_bucket(harness, out, dtype, wire, stage, bucket):
    """Catches a gradient that is filed under its own dtype and looked up under the wire's."""
    used = {dtype, wire}
    harness.check(
        out,
        recipe=recipe_in(dtype),
        precision=next(lowest for lowest in ("bf16", "fp16", "fp32") if lowest in used),
        stage=stage,
        nproc=2,
        settings={"communication_data_type": wire, "zero_optimization.reduce_bucket_size": bucket},
    )


@pytest.mark.parametrize("stage", STAGES)
def test_fp32_accumulation_of_bf16_gradients(harness, out, stage):
    harness.check(
        out,
        recipe=recipe_in("bf16"),
        stage=stage,
        nproc=2,
        grad_accum=3,
        stress_streams=STRESS[-1],
        settings={"data_types.grad_accum_dtype": "fp32"},
    )


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("level", ["elementwise", "block"])
def test_recompute(harness, out, name, level):
    flags = {"recompute": True} if level == "block" else {"recompute_level": level}
    harness.check(out, name, nproc=4, settings={product.TP: 2}, stress_streams=STRESS[-1], **flags)


@pytest.mark.parametrize("offload", ["none", "cpu"])
def test_weights_that_stay_gathered_are_never_stale(harness, out, offload):
    settings = {product.STAGE_3_LIVE: 1e9} | product.offloaded(offload, offload)
    harness.check(out, nproc=2, grad_accum=3, settings=settings, stress_streams=STRESS[-1])


def test_the_reference_implementations_of_the_fused_kernels(harness, out):
    harness.check(out, no_fused_kernels=True)


@product.cpu_only("Gloo is for CPU ranks")
@pytest.mark.parametrize("stage", [0, 3])
def test_gloo(harness, out, stage):
    harness.check(out, stage=stage, nproc=3, backend="gloo")


def test_adam_with_coupled_decay(harness, out):
    harness.check(
        out, recipe=Recipe(optimizer="Adam"), settings={"optimizer.params.adam_w_mode": False}
    )


def test_biases_and_norms_can_be_spared_from_decay(harness, out):
    recipe = Recipe(weight_decay=2, no_decay_of_vectors=True)
    harness.check(out, "gpt2", recipe, nproc=2, spare_biases_and_norms=True)


def test_the_scheduled_learning_rate_is_the_one_applied_and_logged(harness, out):
    # DeepSpeed's WarmupDecayLR, as in tests/fixtures/deepspeed.json, with its two steps at 0.
    rates = tuple(3e-3 * x for x in (0, 0, 1 / 2, 1, 7 / 8, 6 / 8, 5 / 8, 4 / 8, 3 / 8, 2 / 8))
    parameters = {"warmup_num_steps": 2, "warmup_type": "linear", "warmup_max_lr": "auto"}
    run = harness.check(
        out,
        recipe=Recipe(rates=rates),
        settings={"scheduler": {"type": "WarmupDecayLR", "params": parameters}},
    )
    assert run.column("lr") == pytest.approx(rates)


@pytest.mark.parametrize("stage", [0, 3])
def test_overflow_skips_the_step_and_lowers_the_scale(harness, out, stage):
    """With one batch, skipped steps must leave no trace: not in the weights, moments or count."""
    data = product.write_jsonl(out.with_name("one-batch.jsonl"), harness.samples[:36])
    options = {"stage": stage, "nproc": 2, "data": data}
    run = harness.train(
        out,
        recipe=Recipe(steps=14, dtype="fp16", loss_scale=0),
        settings={"fp16.initial_scale_power": 26},
        **options,
    )
    losses = [line["loss"] for line in run.metrics if not line["skipped"]]
    assert 3 < len(losses) < 12
    assert run.column("grad_norm")[0] is None
    assert run.column("loss_scale")[:4] == [2**26, 2**26, 2**25, 2**24]

    scale = run.column("loss_scale")[-1]
    recipe = Recipe(steps=len(losses), dtype="fp16", loss_scale=scale)
    steady = harness.train(out.with_name("steady"), recipe=recipe, **options)
    assert losses == pytest.approx(steady.column("loss"), rel=1e-3)


@product.cpu_only("GPU kernels do not round alike from run to run")
def test_the_same_command_gives_the_same_bits(harness, tmp_path):
    first, second = (
        harness.train(
            tmp_path / f"{stress}",
            recipe=recipe_in("bf16"),
            nproc=3,
            no_shuffle=False,
            stress_streams=stress,
        )
        for stress in STRESS
    )
    assert first.column("loss") == second.column("loss")
    torch.testing.assert_close(first.weights, second.weights, rtol=0, atol=0)


def test_from_scratch_starts_from_the_same_model_on_every_layout(harness, tmp_path):
    def start(label, **flags):
        options = {"recipe": Recipe(steps=0), "from_scratch": True, **flags}
        return harness.train(tmp_path / label, "gpt2", **options).weights

    weights = start("one", stage=0)
    sharded = start("many", nproc=4, settings={"tensor_parallel.autotp_size": 2})
    torch.testing.assert_close(weights, sharded, rtol=0, atol=0)
    table = "transformer.wte.weight"
    assert not torch.equal(weights[table], start("reseeded", seed=1)[table])

    torch.manual_seed(0)
    fresh = transformers.GPT2LMHeadModel(transformers.GPT2Config(**tiny.GPT2))
    for name, expected in fresh.named_parameters():
        assert weights[name].mean() == pytest.approx(expected.mean().item(), abs=0.015), name
        assert weights[name].std() == pytest.approx(expected.std().item(), rel=0.1), name
