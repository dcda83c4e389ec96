"""Past 8,192 tokens at once, a recomputed layer works in chunks."""

import gpus
import oracle
import product
import pytest
import tiny
import torch
from dummy_weights import write_dummy_model
from matrix import each_value
from oracle import Recipe
from product import TP, offloaded

FROM_HOST = {"activation_checkpointing.cpu_checkpointing": True}


def many_tokens(tmp_path, count):
    ids = torch.randint(tiny.VOCABULARY, (count, 40), generator=torch.Generator().manual_seed(0))
    samples = [{"input_ids": row} for row in ids.tolist()]
    return samples, product.write_jsonl(tmp_path / "data.jsonl", samples)


def one_step_in_chunks(harness, tmp_path, name, count, **options):
    samples, data = many_tokens(tmp_path, count)
    recipe = Recipe(steps=1, batch=count)
    run = harness.train(tmp_path / "out", name, recipe, data=data, recompute=True, **options)
    assert f"passes of up to {40 * count} tokens\n" in run.log
    expected = oracle.train(oracle.load(harness.model(name)), samples, recipe)
    oracle.assert_matches(oracle.trajectory_of(run), expected)


@pytest.mark.gpu
@each_value(name=["llama", "gpt2", "gemma2", "gptj", "gpt-neox"], tp=[1, 2])
def test_parity(harness, tmp_path, name, tp):
    one_step_in_chunks(harness, tmp_path, name, 450, nproc=tp, settings={TP: tp})


@gpus.needed
def test_parity_where_attention_takes_some_heads_at_a_time(harness, tmp_path):
    one_step_in_chunks(harness, tmp_path, "llama", 840, **gpus.flags())


def test_an_adapter_in_the_mlp_alone_drops_and_trains_the_same(harness, tmp_path):
    _, data = many_tokens(tmp_path, 450)
    options = {"recipe": Recipe(steps=2, batch=450), "data": data}
    options |= {"lora_rank": 4, "lora_targets": "up_proj", "lora_dropout": 0.3}
    whole = harness.train(tmp_path / "whole", **options)
    chunks = harness.train(tmp_path / "chunks", recompute=True, **options)
    assert chunks.column("grad_norm") == pytest.approx(whole.column("grad_norm"), rel=1e-5)


def half_a_million_tokens(tmp_path, name):
    settings = {"zero_optimization.stage": 3} | offloaded("cpu", "cpu") | FROM_HOST
    flags = {"model": write_dummy_model(tmp_path / "model", name), "seq_len": 500_000}
    flags |= {"dtype": "bf16", "set": [f"{k}={str(v).lower()}" for k, v in settings.items()]}
    return flags, product.run_json("plan", gpu_memory="80GiB", **flags)


def test_8b_with_half_a_million_tokens_fits_one_gpu(tmp_path):
    _, plan = half_a_million_tokens(tmp_path, "8b")
    print(plan["device_bytes"], plan["host_bytes"])
    assert plan["fits"]


@gpus.needed
@pytest.mark.full
@pytest.mark.xdist_group("large")
def test_two_layers_of_8b_run_on_a_gpu_of_their_plan(tmp_path, out):
    flags, plan = half_a_million_tokens(tmp_path, "8b-two-layers")
    data = product.write_jsonl(tmp_path / "data.jsonl", [{"input_ids": [7] * 500_000}])
    memory = plan["device_bytes"] - plan["context_bytes"]
    machine = gpus.flags(capability=90, memory=memory, values=False, report=tmp_path / "report")
    product.train(
        out, data=data, max_steps=2, no_export=True, no_fit_check=True, **flags, **machine
    )
    print(memory, gpus.counts(tmp_path / "report"))
    assert product.read_metrics(out)[-1]["tokens"] == 500_000
