"""What a token costs on simulated GPUs, at published sizes."""

import gpus
import letters
import product
import pytest
from dummy_weights import write_dummy_model

pytestmark = [gpus.needed, pytest.mark.xdist_group("large")]

H100_BANDWIDTH = 3.35e12


def cost_of_tokens(folder, model, sequences, length, tokens=8, **flags):
    """The simulator's counts for each further token of all sequences."""
    folder.mkdir(exist_ok=True)
    data = product.write_jsonl(folder / "data.jsonl", [{"prompt_ids": [7] * length}] * sequences)
    flags |= {"model": model, "data": data, "output": folder / "answers.jsonl", "overwrite": True}
    flags |= gpus.flags(gpu="h100", values=False, report=folder / "report.json")

    def after(count):
        product.run("generate", dtype="bf16", max_new_tokens=count, **flags)
        return gpus.counts(folder / "report.json")[0]

    first, both = after(8), after(8 + tokens)
    return {key: (both[key] - first[key]) / tokens for key in both if key != "kernels"}


def test_a_token_takes_few_launches_and_copies_no_cache(tmp_path):
    def cost(layers, length):
        model = write_dummy_model(
            tmp_path / str(layers), "1.7b", num_hidden_layers=layers, vocab_size=4096
        )
        return cost_of_tokens(tmp_path, model, 16, length, temperature=1)

    shallow, deep = cost(1, 512), cost(3, 512)
    assert (deep["kernel_launches"] - shallow["kernel_launches"]) / 2 <= 12
    cache_of_a_layer = 16 * 524 * 2 * 8 * 128 * 2
    assert (deep["other_bytes"] - shallow["other_bytes"]) / 2 < 1.25 * cache_of_a_layer
    assert deep["host_waits"] <= 1 / 8 and deep["pageable_copies"] == 0


def test_a_4_bit_base_is_not_expanded_for_each_token(tmp_path):
    model = write_dummy_model(tmp_path / "model", "1.7b", num_hidden_layers=1, vocab_size=4096)
    cost = cost_of_tokens(tmp_path, model, 2, 16, quantize_base="nf4")
    assert cost["other_bytes"] < 50e6 / 20  # the layer has 50M weights


@pytest.mark.full
@pytest.mark.parametrize(
    "length",
    [pytest.param(512, marks=pytest.mark.xfail(strict=True, reason="it reaches 57%")), 1024],
)
def test_decoding_nears_the_limit_of_the_bandwidth(tmp_path, length):
    model = write_dummy_model(tmp_path / "model", "1.7b")
    seconds = cost_of_tokens(tmp_path, model, 256, length, temperature=1)["estimated_seconds"]
    moved = 2 * 1.72e9 + 256 * (length + 12) * 28 * 2 * 8 * 128 * 2
    share = moved / H100_BANDWIDTH / seconds
    print(f"{length}: {seconds * 1e3:.2f} ms a token, {share:.0%} of the limit")
    assert share > 0.6


@pytest.mark.parametrize(
    ("name", "ranks", "settings"),
    [
        ("8b-short", 2, {"repetition_penalty": 1.1, "do_sample": True, "top_p": 0.9}),
        pytest.param("a3b-short", 1, {}, marks=pytest.mark.full),
        pytest.param("27b-short", 2, {}, marks=pytest.mark.full),
        pytest.param("2b-softcap", 1, {}, marks=pytest.mark.full),
    ],
)
def test_it_runs_within_its_plan(tmp_path, name, ranks, settings):
    model = write_dummy_model(tmp_path / "model", name)
    product.write_json(model / "generation_config.json", settings)
    flags = {"model": model, "dtype": "bf16", "max_new_tokens": 4, "max_sequences": 48}
    flags |= {"gpu_memory": "80GiB", "nproc": ranks}
    plan = product.run_json("plan", generate=True, seq_len=600, **flags)
    assert plan["sequences"] == 48 and plan["rank"]["device"]["cache"] > 0
    data = product.write_jsonl(tmp_path / "data.jsonl", [{"prompt_ids": [7] * 600}] * 50)
    planned, report = plan["device_bytes"] - plan["context_bytes"], tmp_path / "report.json"
    flags |= gpus.flags(ranks, capability=90, memory=planned, values=False, report=report)
    product.run("generate", data=data, output=tmp_path / "answers.jsonl", **flags)
    assert max(gpu["peak_bytes"] for gpu in gpus.counts(report)) > 0.6 * planned


def test_a_chat_keeps_its_cache_between_turns(tmp_path):
    model = letters.save(tmp_path / "model", weights=True)

    def flops(*messages):
        machine = gpus.flags(report=tmp_path / "report.json")
        typed = "".join(f"{message}\n" for message in messages)
        product.run(
            "chat",
            model=model,
            max_new_tokens=4,
            typed=typed,
            system="s" * 500,
            dtype="fp32",
            **machine,
        )
        return gpus.counts(tmp_path / "report.json")[0]["gemm_flops"]

    none, one, three = flops(), flops("Hi"), flops("Hi", "So?", "Bye")
    assert three - one < (one - none) / 3
