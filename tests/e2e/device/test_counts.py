"""A step's kernel launches and memory traffic on a simulated GPU, at real shapes. Run with -s for
the counts in docs/reference/performance.md."""

import gpus
import product
import pytest
from dummy_weights import write_dummy_model

pytestmark = [gpus.needed, pytest.mark.xdist_group("large")]

LENGTH = 1024
GB = 1e9
STAGE_3 = {"zero_optimization.stage": 3}
LORA = {"lora_rank": 16}
# Backward goes through the same layers as with adapters, and computes no weight's gradient there.
FROZEN = {"freeze": r"^(?!model\.layers\.0\.input_layernorm)"}


def counts_of_a_step(
    folder, name, ranks=1, settings=STAGE_3, capability=90, length=LENGTH, **flags
):
    """The simulator's counts for rank 0 in the second step."""
    folder.mkdir(exist_ok=True)
    model = write_dummy_model(folder / "model", name)
    samples = 2 * ranks * flags["micro_batch"] * flags.get("grad_accum", 1)
    records = [{"input_ids": [7] * (length - i % 2)} for i in range(samples)]
    flags |= {"model": model, "data": product.write_jsonl(folder / "data.jsonl", records)}
    flags |= {"set": product.assignments(settings)}
    flags |= gpus.flags(ranks, capability=capability, values=False, report=folder / "report.json")

    def after(steps):
        output = folder / str(steps)
        product.run("train", output=output, dtype="bf16", max_steps=steps, no_export=True, **flags)
        return gpus.counts(folder / "report.json")[0]

    first, both = after(1), after(2)
    counts = {key: both[key] - first[key] for key in first}
    print(name, counts["kernel_launches"], f"launches, {counts['other_bytes'] / GB:.1f} GB")
    return counts


@pytest.mark.parametrize(
    ("name", "ranks", "micro_batch", "grad_accum", "launches", "gigabytes"),
    [
        ("1.5b", 1, 8, 1, 1100, 102),
        pytest.param("1.5b", 1, 2, 8, 2100, 190, marks=pytest.mark.full),
        pytest.param("qwen3-8b", 4, 4, 1, 1850, 127, marks=pytest.mark.full),
        pytest.param("qwen3-8b", 4, 2, 8, 6700, 400, marks=pytest.mark.full),
    ],
)
def test_a_step_keeps_to_its_budget(
    tmp_path, name, ranks, micro_batch, grad_accum, launches, gigabytes
):
    counts = counts_of_a_step(tmp_path, name, ranks, micro_batch=micro_batch, grad_accum=grad_accum)
    assert counts["kernel_launches"] <= launches
    assert counts["other_bytes"] <= gigabytes * GB
    assert counts["pageable_copies"] == 0


def test_a_further_pass_adds_its_gradients_in_the_matmuls(tmp_path):
    """A kernel that added them to their fp32 sum would move 10 bytes for each weight."""
    two, three = (
        counts_of_a_step(
            tmp_path / str(n),
            "8b-two-layers",
            micro_batch=1,
            grad_accum=n,
            pass_tokens=0,
            freeze="embed|lm_head",
        )
        for n in (2, 3)
    )
    weights = 2 * 218e6
    assert three["other_bytes"] - two["other_bytes"] < 4 * weights


@pytest.mark.parametrize("tp", [1, 2])
def test_recomputation_leaves_out_a_layers_last_matmul(tmp_path, tp):
    settings = STAGE_3 | {product.TP: tp}
    plain, recomputed = (
        counts_of_a_step(
            tmp_path / str(flag),
            "8b-two-layers",
            tp,
            settings,
            micro_batch=1,
            pass_tokens=0,
            recompute=flag,
        )
        for flag in (False, True)
    )
    # Of each layer's four matmuls, the three before the MLP's last run again.
    assert recomputed["gemms"] - plain["gemms"] == 2 * 3


@pytest.mark.full
@pytest.mark.parametrize(("name", "launches"), [("1.5b", 870), ("qwen3-8b", 1120)])
def test_adapters_add_few_launches(tmp_path, name, launches):
    adapted = counts_of_a_step(tmp_path / "lora", name, micro_batch=4, **LORA)
    frozen = counts_of_a_step(tmp_path / "frozen", name, micro_batch=4, **FROZEN)
    assert adapted["kernel_launches"] - frozen["kernel_launches"] <= launches


@pytest.mark.parametrize("flags", [{}, pytest.param({"lora_rank": 4}, marks=pytest.mark.full)])
def test_more_experts_add_no_launch_and_no_wait(tmp_path, flags):
    """The update takes a launch for each bucket, so the experts are frozen or get adapters."""
    flags = {"micro_batch": 2, **(flags or {"freeze": "experts"})}
    few, many = (
        counts_of_a_step(tmp_path / name, name, **flags)
        for name in ("a3b-few-experts", "a3b-short")
    )
    assert many["kernel_launches"] == few["kernel_launches"]
    assert (
        many["host_waits"] <= 3 and many["pageable_copies"] == 0
    )  # start-up's waits vary a little


MOE_STEP = {"length": 2048, "micro_batch": 4, "recompute": True, "attention": "flash"}


def test_an_moe_step_keeps_to_its_budget_of_bytes(tmp_path):
    assert counts_of_a_step(tmp_path, "a3b-two-layers", **MOE_STEP)["other_bytes"] < 77 * GB


@gpus.cutlass_needed
@pytest.mark.parametrize(
    "flags",
    [{"lora_rank": 4, "quantize_base": "nf4"}, pytest.param(LORA, marks=pytest.mark.full)],
)
def test_adapted_experts_below_hopper_take_few_launches_and_one_wait(tmp_path, flags):
    counts = counts_of_a_step(tmp_path, "a3b-two-layers", capability=86, **MOE_STEP, **flags)
    assert counts["kernel_launches"] < 400
    assert counts["host_waits"] <= 1


def test_large_experts_go_one_by_one_and_without_values_each_gets_tokens(tmp_path):
    """Each of the 8 experts has matmuls of its own: 2 in forward and 4 in backward."""
    counts = counts_of_a_step(tmp_path, "8x7b-one-layer", capability=89, micro_batch=2)
    assert counts["gemms"] > 8 * 6


def test_an_odd_vocabulary_gets_no_unaligned_matmul(tmp_path):
    counts = counts_of_a_step(tmp_path, "odd-vocabulary", micro_batch=2)
    assert counts["gemms"] > 0 and counts["unaligned_gemms"] == 0


def test_a_hybrid_step_keeps_to_its_budget(tmp_path):
    flags = {"micro_batch": 4, "recompute": True, "attention": "flash", **LORA}
    counts = counts_of_a_step(tmp_path, "27b-short", length=2048, **flags)
    assert counts["kernel_launches"] < 900
    assert counts["other_bytes"] < 85 * GB


def test_delta_nets_memory_is_linear_in_the_length(tmp_path):
    model = write_dummy_model(tmp_path / "model", "hybrid-short")

    def peak(length):
        data = product.write_jsonl(tmp_path / "data.jsonl", [{"input_ids": [7] * length}])
        machine = gpus.flags(capability=90, values=False, report=tmp_path / "report.json")
        flags = {"seq_len": length, "head_rows": 512, "no_export": True, **LORA, **machine}
        product.train(tmp_path / str(length), model=model, data=data, dtype="bf16", **flags)
        return gpus.counts(tmp_path / "report.json")[0]["peak_bytes"]

    usual, twice, ten_times = map(peak, (2048, 4096, 20480))
    print(f"{usual / GB:.2f}, {twice / GB:.2f} and {ten_times / GB:.2f} GB")
    assert ten_times - usual <= 1.1 * 9 * (twice - usual)


def test_small_buckets_add_no_gathers(tmp_path):
    """With frozen layers, gathers are all that their buckets could multiply."""

    def launches(bucket):
        settings = STAGE_3 | {"zero_optimization.reduce_bucket_size": bucket}
        settings |= {"zero_optimization.stage3_max_live_parameters": 0}
        options = {"micro_batch": 1, **FROZEN}
        return counts_of_a_step(tmp_path / str(bucket), "8b-two-layers", 2, settings, **options)

    assert launches("auto")["kernel_launches"] == launches(10**9)["kernel_launches"]
