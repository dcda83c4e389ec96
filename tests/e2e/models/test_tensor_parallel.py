"""Tensor parallelism must change nothing but rounding; so must evaluating and generating."""

import collections
import math

import oracle
import product
import pytest
import tokenizers
import torch
from matrix import most_pairs
from oracle import Recipe

pytestmark = pytest.mark.gpu

STRESS = None if product.ON_GPU else 3
SIZE = "tensor_parallel.autotp_size"
RULES = "tensor_parallel.partition_config"


def grid(tp, dp=1, settings=None):
    return {"nproc": tp * dp, "settings": {SIZE: tp, **(settings or {})}}


# The llama's 9 heads and 3 key-value heads split unevenly in 2, evenly in 3, and are shared in 4.
@most_pairs(tp=[2, 3, 4], dp=[1, 2], stage=[0, 1, 2, 3], accumulation=[1, 3])
def test_fp32(harness, out, tp, dp, stage, accumulation):
    stress = STRESS if accumulation == 3 else None
    harness.check(out, stage=stage, grad_accum=accumulation, stress_streams=stress, **grid(tp, dp))


@most_pairs(dtype=["bf16", "fp16"], tp=[2, 4], stage=[1, 3])
def test_16_bits(harness, out, dtype, tp, stage):
    recipe = Recipe(dtype=dtype, loss_scale=256 if dtype == "fp16" else 1)
    harness.check(out, recipe=recipe, stage=stage, **grid(tp, 4 // tp))


@pytest.mark.parametrize(
    ("name", "tp"), [("gpt2", 2), ("gpt2-variant", 3), ("qwen2", 4), ("llama-untied-biased", 2)]
)
def test_architectures(harness, out, name, tp):
    layout = grid(tp, 2 if tp == 2 else 1, {"tensor_parallel.tp_grain_size": 8})
    harness.check(out, name, recompute=True, **layout)


def rules(*specs, defaults=True):
    layer_specs = [{"patterns": [pattern], "partition_type": kind} for pattern, kind in specs]
    return {RULES: {"use_default_specs": defaults, "layer_specs": layer_specs}}


def test_partition_config_decides_what_is_tensor_parallel(harness, tmp_path):
    only_one_mlp = rules(
        (r"model\.layers\.1\.mlp\.(gate|up)_proj\.weight$", "column"),
        (r"model\.layers\.1\..*\.down_proj", "row"),
        defaults=False,
    )
    memory = [
        harness.check(tmp_path / str(i), **grid(2, 1, settings)).metrics[0]["peak_memory_bytes"]
        for i, settings in enumerate([only_one_mlp, rules((r".*self_attn", "skip")), None])
    ]
    assert memory[0] > memory[1] > memory[2]


@pytest.mark.parametrize(
    ("tp", "settings", "words"),
    [
        (2, rules((r"self_attn\.q_proj", "column")), [r"self_attn\.q_proj", "matches no weight"]),
        (2, rules((r".*\.q_proj", "row")), ["model.layers.0.self_attn.q_proj.weight", "column"]),
        (2, rules((r".*\.o_proj", "skip")), ["model.layers.0.self_attn.o_proj.weight"]),
        (2, rules((r".*norm", "column")), ["input_layernorm.weight", "skip"]),
        (2, rules((r"(", "column")), ["regular expression"]),
        (3, {}, ["autotp_size", "--nproc 3"]),
    ],
)
def test_an_impossible_partition_is_refused(harness, out, tp, settings, words):
    section = {"autotp_size": tp, "partition_config": settings.get(RULES)}
    config = product.write_json(out.with_name("ds.json"), {"tensor_parallel": section})
    error = product.refusal("train", **harness.flags(output=out, config=config, nproc=2))
    assert all(word in error for word in words), error


def test_a_global_batch_in_deepspeeds_count_is_accepted(harness, out):
    options = grid(2, 1, {"train_batch_size": 8})
    run = harness.train(out, recipe=Recipe(steps=1), micro_batch=2, grad_accum=2, **options)
    assert run.column("samples") == [4]
    assert "as DeepSpeed does" in run.log


def inference(harness, command, name, tp, dp, **flags):
    flags |= {"nproc": tp * dp, "dtype": "fp32", "set": [f"{SIZE}={tp}"]}
    return product.run_json(command, model=harness.model(name), stress_streams=STRESS, **flags)


@pytest.mark.parametrize(("name", "tp", "dp"), [("llama", 1, 3), ("llama", 4, 1), ("gpt2", 2, 2)])
def test_eval(harness, name, tp, dp):
    result = inference(harness, "eval", name, tp, dp, data=harness.data, micro_batch=2)
    expected = oracle.mean_loss(oracle.load(harness.model(name)), harness.samples).item()
    assert result["loss"] == pytest.approx(expected, rel=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(expected), rel=1e-4)


def test_inference_allocates_nothing_but_the_weights(harness):
    weights = sum(t.nbytes for t in product.read_weights(harness.model()).values())
    of_generate = {"prompt": "a", "max_new_tokens": 2}
    for command, flags in [("eval", {"data": harness.data}), ("generate", of_generate)]:
        result = inference(harness, command, "llama", 1, 1, **flags)
        assert weights <= result["peak_memory_bytes"] < 1.1 * weights


@pytest.mark.parametrize(
    ("name", "tp", "dp"),
    [("llama3-rope", 1, 1), ("llama3-rope", 4, 1), ("qwen2", 2, 2), ("gpt2-variant", 3, 2)],
)
def test_greedy_generation(harness, name, tp, dp):
    result = inference(harness, "generate", name, tp, dp, prompt="Once upon", max_new_tokens=30)
    tokenizer = tokenizers.Tokenizer.from_file(str(harness.model(name) / "tokenizer.json"))
    prompt = torch.tensor([tokenizer.encode("Once upon").ids])
    model = oracle.load(harness.model(name))
    expected = model.generate(prompt, do_sample=False, max_new_tokens=30)[0, prompt.shape[1] :]
    assert result["token_ids"] == expected.tolist()
    assert len(set(result["token_ids"])) > 3  # or the comparison would show little
    assert result["text"] == tokenizer.decode([i for i in expected.tolist() if i != 2])


def test_sampling_keeps_to_the_most_probable_tokens_and_to_the_seed(harness):
    def sample(tp=1, **flags):
        flags |= {"prompt": "Once", "max_new_tokens": 50, "temperature": 1.5}
        return inference(harness, "generate", "qwen2", tp, 1, **flags)

    def places(result):
        """For each token: its rank among the model's, and the probability of those above it."""
        ids = result["prompt_token_ids"] + result["token_ids"]
        logits = oracle.load(harness.model("qwen2"))(torch.tensor([ids])).logits[0] / 1.5
        for at in range(len(result["prompt_token_ids"]), len(ids)):
            likelier = logits[at - 1] > logits[at - 1, ids[at]]
            yield likelier.sum().item(), logits[at - 1].softmax(0)[likelier].sum().item()

    top_k = sample(top_k=3, seed=1)
    assert collections.Counter(rank for rank, _ in places(top_k)).keys() == {0, 1, 2}
    assert 0.1 < max(mass for _, mass in places(sample(top_p=0.2))) < 0.2
    assert sample(tp=2, top_k=3, seed=1)["token_ids"] == top_k["token_ids"]
    assert sample(top_k=3, seed=2)["token_ids"] != top_k["token_ids"]
