"""Whatever the layout, the batch and the cache, the answers are the model's."""

import json
import random

import gpus
import oracle
import peft
import product
import pytest
import tiny
import torch
from matrix import each_value, most_pairs, quick_ones_of
from product import SP, STRESS, TP, expert_parallel, offloaded

# A tiny model's windows have 7 tokens, and a page has 16.
LENGTHS = [1, 2, 16, 17, 33, 5, 9, 30]
SAMPLING = {"temperature": 1.2, "num_generations": 2, "max_new_tokens": 24, "dtype": "fp32"}
CRAMPED = {"cache_tokens": 128, "max_sequences": 5, "pass_tokens": 20}


def prompts_of(lengths):
    rng = random.Random(0)
    return [[rng.randrange(3, tiny.VOCABULARY) for _ in range(length)] for length in lengths]


def answers_to(prompts, folder, **flags):
    folder.mkdir(exist_ok=True)
    data = product.write_jsonl(folder / "prompts.jsonl", [{"prompt_ids": ids} for ids in prompts])
    product.run("generate", data=data, output=folder / "answers.jsonl", overwrite=True, **flags)
    return [json.loads(line) for line in (folder / "answers.jsonl").read_text().splitlines()]


@torch.no_grad()
def logprobs_under(model, line):
    ids = torch.tensor([line["prompt_ids"] + line["completion_ids"]])
    logits = model(input_ids=ids).logits[0, len(line["prompt_ids"]) - 1 : -1].float()
    return logits.log_softmax(1).gather(1, ids[0, len(line["prompt_ids"]) :, None])[:, 0]


def assert_are_the_models(lines, model):
    assert sum(len(line["completion_ids"]) for line in lines) > 8 * len(lines)
    for line in lines:
        ours = torch.tensor(line["logprobs"])
        torch.testing.assert_close(ours, logprobs_under(model, line), rtol=1e-4, atol=1e-5)


def tokens_in(lines):
    return [line["completion_ids"] for line in lines]


QUICK = ["llama", "gemma2", "gemma4", "gpt-oss", "qwen3.5-moe", "ministral3", "gpt2", "gptj"]
QUICK += ["deepseek-v3", "lfm2", "nemotron-h"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", quick_ones_of(tiny.MODELS, QUICK))
def test_each_family_with_the_cache_under_pressure(harness, tmp_path, name):
    prompts = prompts_of(LENGTHS)
    lines = answers_to(prompts, tmp_path, model=harness.model(name), nproc=2, **SAMPLING, **CRAMPED)
    assert [line["prompt_ids"] for line in lines] == [ids for ids in prompts for _ in range(2)]
    assert_are_the_models(lines, oracle.load(harness.model(name)))


@pytest.fixture(scope="module")
def answers_of_one_rank(harness, tmp_path_factory):
    known = {}

    def answers(name):
        if name not in known:
            folder = tmp_path_factory.mktemp("alone")
            known[name] = answers_to(
                prompts_of(LENGTHS), folder, model=harness.model(name), **SAMPLING
            )
            assert_are_the_models(known[name], oracle.load(harness.model(name)))
        return known[name]

    return answers


LAYOUTS = {
    "one at a time": (1, {"max_sequences": 1}, {}),
    "replicas": (3, {"stage": 2}, {}),
    "pipeline": (3, {}, {}),
    "two pipelines": (4, {"shard_size": 2}, {}),
    "tensor": (4, {}, {TP: 2}),
    "experts": (4, {}, expert_parallel(2) | {SP: 2}),
    "offloaded": (2, {}, offloaded("none", "cpu")),
    "unfused": (1, {"no_fused_kernels": True}, {}),
}


@pytest.mark.gpu
@most_pairs(
    name=["qwen3.5-moe", "gemma4-moe", "gpt-oss"],
    layout=[*LAYOUTS],
    cramped=[False, True],
    device=["cpu", "gpus"],
    cover_only=True,
)
def test_sampled_answers_are_the_same_on_every_layout(
    harness, tmp_path, answers_of_one_rank, name, layout, cramped, device
):
    ranks, flags, settings = LAYOUTS[layout]
    machine = gpus.flags(ranks) if device == "gpus" else {"nproc": ranks, "stress_streams": STRESS}
    flags = (CRAMPED if cramped else {}) | flags | machine | {"set": product.assignments(settings)}
    lines = answers_to(
        prompts_of(LENGTHS), tmp_path, model=harness.model(name), **SAMPLING, **flags
    )
    assert tokens_in(lines) == tokens_in(answers_of_one_rank(name))
    assert_are_the_models(lines, oracle.load(harness.model(name)))


def test_more_ranks_than_blocks(harness, tmp_path, answers_of_one_rank):
    flags = {"model": harness.model("gpt-oss"), "nproc": 6, **SAMPLING}
    lines = answers_to(prompts_of(LENGTHS), tmp_path, **flags)
    assert tokens_in(lines) == tokens_in(answers_of_one_rank("gpt-oss"))


@pytest.mark.gpu
@each_value(name=["llama-64", "llama-128", "qwen3-moe-aligned"], device=["cpu", "gpus"])
def test_bf16_is_as_accurate_as_pytorch(harness, tmp_path, name, device):
    flags = SAMPLING | {"dtype": "bf16"} | (gpus.flags(capability=90) if device == "gpus" else {})
    lines = answers_to(prompts_of([*LENGTHS, 70]), tmp_path, model=harness.model(name), **flags)
    exact, pytorch = (
        torch.cat([logprobs_under(oracle.load(harness.model(name), dtype), line) for line in lines])
        for dtype in (torch.float32, torch.bfloat16)
    )
    ours = torch.tensor([value for line in lines for value in line["logprobs"]])
    assert (ours - exact).norm() <= 3 * (pytorch - exact).norm()


def test_longrope_rotates_a_sequence_anew_once_it_is_long(harness, tmp_path):
    folder = harness.model("phi3-longrope")
    lines = answers_to(prompts_of([55, 64, 65, 70]), tmp_path, model=folder, nproc=2, **SAMPLING)
    model = oracle.load(folder)
    for line in lines:
        ids = list(line["prompt_ids"])
        for token, ours in zip(line["completion_ids"], line["logprobs"], strict=True):
            logits = model(input_ids=torch.tensor([ids])).logits[0, -1]
            assert ours == pytest.approx(logits.log_softmax(0)[token].item(), rel=1e-4)
            ids.append(token)


@pytest.mark.gpu
def test_an_adapter(harness, tmp_path):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(oracle.load(harness.model()), config)
    model.save_pretrained(tmp_path / "adapter")
    flags = {"model": harness.model(), "adapter": tmp_path / "adapter", "nproc": 2, **SAMPLING}
    assert_are_the_models(answers_to(prompts_of(LENGTHS), tmp_path, **flags), model.eval())


@pytest.mark.parametrize(
    "flags",
    [{"quantize_base": "nf4"}, {"set": product.assignments(offloaded("none", "cpu"))}],
    ids=["nf4", "offloaded"],
)
def test_weights_are_held_as_far_as_they_fit(tmp_path, flags):
    tiny.make_model("llama", hidden_size=180, num_hidden_layers=16).save_pretrained(tmp_path / "m")
    data = product.write_jsonl(tmp_path / "data.jsonl", [{"prompt_ids": [5, 6, 7]}])
    flags = flags | {"model": tmp_path / "m", "dtype": "fp32", "max_new_tokens": 9, "device": "cpu"}
    least_work = {"seq_len": 3, "max_sequences": 1, "pass_tokens": 3}
    planned = product.run_json("plan", generate=True, **least_work, **flags)
    weights = sum(tensor.nbytes for tensor in product.read_weights(tmp_path / "m").values())

    def run(spare):
        output = tmp_path / f"{spare}.jsonl"
        memory = planned["device_bytes"] + spare
        result = product.run_json("generate", data=data, output=output, gpu_memory=memory, **flags)
        return result["peak_memory_bytes"], output.read_text()

    (least, expected), (all_held, answer) = run(-weights // 2), run(4 * weights)
    assert least < 0.7 * weights < all_held
    assert answer == expected


def test_at_stage_3_no_rank_holds_the_whole_model(tmp_path):
    tiny.make_model("llama", hidden_size=180, num_hidden_layers=12).save_pretrained(tmp_path / "m")
    data = product.write_jsonl(tmp_path / "data.jsonl", [{"prompt_ids": [5, 6, 7]}] * 3)
    flags = {"model": tmp_path / "m", "data": data, "output": tmp_path / "answers.jsonl"}
    result = product.run_json("generate", nproc=2, max_new_tokens=20, dtype="fp32", **flags)
    weights = sum(tensor.nbytes for tensor in product.read_weights(tmp_path / "m").values())
    assert result["peak_memory_bytes"] < 0.65 * weights
