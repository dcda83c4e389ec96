"""Each sampler draws from the distribution that transformers' logits processors give."""

import json
import shutil

import gpus
import oracle
import product
import pytest
import torch
import transformers
from generation.test_generator import answers_to

PROMPT = [40, 41, 42, 17, 99, 3, 64, 120]
DRAWS = 6000
SAMPLERS = {
    "temperature": {"temperature": 0.7},
    "top-k": {"top_k": 5},
    "top-p": {"top_p": 0.4, "temperature": 1.3},
    "min-p": {"min_p": 0.3},
    "penalty": {"repetition_penalty": 0.3, "temperature": 1.0},
    "all": {"repetition_penalty": 1.8, "temperature": 1.5, "top_k": 30, "top_p": 0.7, "min_p": 0.4},
}


@torch.no_grad()
def distribution_of(model, **settings):
    settings = {"top_k": 0, "max_new_tokens": 1, "do_sample": True} | settings
    out = model.generate(
        torch.tensor([PROMPT]), output_scores=True, return_dict_in_generate=True, **settings
    )
    return out.scores[0][0].double().softmax(0)


def assert_follow(tokens, probabilities):
    """Pearson's test, which a true sampler fails once in a million. Rare tokens are pooled."""
    counts = torch.bincount(torch.tensor(tokens), minlength=len(probabilities)).double()
    assert counts[probabilities == 0].sum() == 0
    expected = probabilities * len(tokens)
    is_rare = expected < 10
    seen, expected = (torch.cat([x[~is_rare], x[is_rare].sum(0, True)]) for x in (counts, expected))
    statistic = ((seen - expected) ** 2 / expected)[expected > 0].sum()
    freedom = (expected > 0).sum().double() - 1
    assert freedom >= 1
    assert torch.special.gammaincc(freedom / 2, statistic / 2) > 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sampler", "device"),
    [*((name, "cpu") for name in SAMPLERS), pytest.param("all", "gpus", marks=gpus.needed)],
)
def test_the_distribution(harness, tmp_path, sampler, device):
    flags = {"model": harness.model("qwen2"), "dtype": "fp32", "max_new_tokens": 1}
    flags |= SAMPLERS[sampler] | (gpus.flags() if device == "gpus" else {})
    lines = answers_to([PROMPT] * 20, tmp_path, num_generations=DRAWS // 20, **flags)
    model = oracle.load(harness.model("qwen2"))
    tokens = [line["completion_ids"][0] for line in lines]
    assert_follow(tokens, distribution_of(model, **SAMPLERS[sampler]))
    own = distribution_of(model).log()[tokens].float()
    torch.testing.assert_close(
        torch.tensor([line["logprobs"][0] for line in lines]), own, rtol=1e-4, atol=0
    )


def with_generation_config(harness, folder, **settings):
    model = shutil.copytree(harness.model("qwen2"), folder / "model")
    product.write_json(model / "generation_config.json", settings)
    return model


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({"do_sample": True, "temperature": 2.0}, {}),  # transformers then takes the top 50
        ({"do_sample": True, "top_k": 4, "top_p": 0.9}, {"top_k": 20}),
    ],
)
def test_the_models_settings_apply_unless_a_flag_wins(harness, tmp_path, settings, flags):
    model = with_generation_config(harness, tmp_path, max_new_tokens=1, **settings)
    lines = answers_to([PROMPT] * DRAWS, tmp_path, model=model, dtype="fp32", **flags)
    with torch.no_grad():
        out = oracle.load(model).generate(
            torch.tensor([PROMPT]), output_scores=True, return_dict_in_generate=True, **flags
        )
    assert_follow(
        [token for line in lines for token in line["completion_ids"]],
        out.scores[0][0].double().softmax(0),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [{}, {"temperature": 0, "num_generations": 2, "nproc": 2}])
def test_greedy_with_the_models_repetition_penalty(harness, tmp_path, flags):
    settings = {"repetition_penalty": 1.6, "max_new_tokens": 40, "temperature": 0.6}
    model = with_generation_config(harness, tmp_path, do_sample=bool(flags), **settings)
    expected = oracle.load(model).generate(torch.tensor([PROMPT]), do_sample=False)
    for line in answers_to([PROMPT], tmp_path, model=model, dtype="fp32", **flags):
        assert PROMPT + line["completion_ids"] == expected[0].tolist()


def test_settings_that_are_not_implemented_are_named(harness, tmp_path):
    neutral = transformers.GenerationConfig().to_dict() | {"num_beams": 1, "typical_p": 1.0}
    model = with_generation_config(harness, tmp_path, **neutral)
    flags = {"model": model, "prompt": "Low", "max_new_tokens": 1}
    assert "not used" not in product.run("generate", **flags).stderr
    product.write_json(model / "generation_config.json", {"num_beams": 4})
    assert "num_beams" in product.run("generate", **flags).stderr
    product.write_json(model / "generation_config.json", {"do_sample": True, "top_p": 7})
    assert "generation_config.json has top_p 7" in product.refusal("generate", **flags)


def test_several_answers_to_one_prompt_differ_and_follow_the_seed(harness):
    flags = {"model": harness.model(), "prompt": "Low", "max_new_tokens": 8, "num_generations": 3}
    first, again, other = (product.run_json("generate", seed=seed, **flags) for seed in (1, 1, 2))
    assert first["answers"] == again["answers"] != other["answers"]
    assert len({json.dumps(answer) for answer in first["answers"]}) == 3
    assert "--- answer 3" in product.run("generate", **flags).stdout
