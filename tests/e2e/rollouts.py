"""Prompts and rewards for runs that generate, and the replay of their answers in plain PyTorch."""

import itertools
import json
import random
import textwrap

import oracle
import product
import tiny
import torch

ANSWERS = 4
NEW_TOKENS = 10
# A tenth of the tokens end an answer, so some answers end and some are cut off.
STOPS = list("0123456789+*#")
# A record's `kind` decides whether its answers all get the same reward, or some get none.
REWARDS = """
def spread(completion_ids, kind, **_):
    return [
        1.0 if k == "level" else None if k == "partial" and ids[0] % 2 else sum(ids) % 7 / 3
        for ids, k in zip(completion_ids, kind)
    ]

def short(completion_ids, kind, **_):
    return [-len(ids) / 10 if k == "both" else None for ids, k in zip(completion_ids, kind)]
"""
WEIGHTS = [1, 0.5]


def make_prompts(count, seed=0):
    """Some are longer than the tiny models' sliding window, and one has a single token."""
    draw = random.Random(seed)
    kinds = itertools.cycle(["both", "level", "partial", "both"])
    return [
        {
            "prompt_ids": draw.choices(
                range(3, tiny.VOCABULARY), k=draw.randint(2, 20) if i else 1
            ),
            "kind": next(kinds),
        }
        for i in range(count)
    ]


PROMPTS = make_prompts(13)  # an epoch's last step has one, so some rank may get no answer


def reward_file(folder, code=REWARDS, name="rewards.py"):
    (folder / name).write_text(textwrap.dedent(code))
    return folder / name


def grpo_flags(folder, **flags):
    file = reward_file(folder)
    return {
        "objective": "grpo",
        "data": product.write_jsonl(folder / "prompts.jsonl", PROMPTS),
        "reward": [f"{file}:spread", f"{file}:short"],
        "reward_weights": WEIGHTS,
        "num_generations": ANSWERS,
        "max_new_tokens": NEW_TOKENS,
        "stop": STOPS,
        "log_completions": True,
    } | flags


def read_completions(output):
    return [json.loads(line) for line in (output / "completions.jsonl").read_text().splitlines()]


def batches_of(output):
    """The lines of each step that generated."""
    by_step = itertools.groupby(read_completions(output), lambda line: line["step"])
    return [list(lines) for _, lines in by_step]


def answer_logits(model, line):
    ids = torch.tensor([line["prompt_ids"] + line["completion_ids"]])
    return model(input_ids=ids).logits[0, len(line["prompt_ids"]) - 1 : -1].float()


def answer_logprobs(model, line, temperature=1):
    all_tokens = (answer_logits(model, line) / temperature).log_softmax(1)
    return all_tokens[range(len(all_tokens)), line["completion_ids"]]


def expected_rewards(lines):
    functions = {}
    exec(REWARDS, functions)
    kinds = {tuple(record["prompt_ids"]): record["kind"] for record in PROMPTS}
    given = {
        "completion_ids": [line["completion_ids"] for line in lines],
        "kind": [kinds[tuple(line["prompt_ids"])] for line in lines],
    }
    each = [functions[name](**given) for name in ("spread", "short")]
    table = torch.tensor([[torch.nan if r is None else r for r in row] for row in each]).double()
    totals = (table * torch.tensor(WEIGHTS)[:, None]).nansum(0)
    return totals.masked_fill(table.isnan().all(0), torch.nan)


def expected_advantages(lines):
    groups = expected_rewards(lines).view(-1, ANSWERS)
    centred = groups - groups.nanmean(1, keepdim=True)
    variances = centred.square().nansum(1, keepdim=True) / (
        groups.isfinite().sum(1, keepdim=True) - 1
    )
    return (centred / (variances.sqrt() + 1e-4)).nan_to_num(0).flatten()


class PolicyLoss:
    """GRPO's loss with DAPO's normalisation, one answer at a time and with nothing skipped."""

    def __init__(self, reference=None, beta=0, temperature=1, check_logprobs=True):
        self.reference, self.beta, self.temperature = reference, beta, temperature
        self.check_logprobs, self.sampled, self.divergences = check_logprobs, {}, []

    def __call__(self, model, batch):
        (lines,) = batch
        total = divergence = 0
        for line, advantage in zip(lines, expected_advantages(lines).tolist(), strict=True):
            own = answer_logprobs(model, line, self.temperature)
            if id(line) not in self.sampled and self.check_logprobs:
                logged = torch.tensor(line["logprobs"])
                torch.testing.assert_close(logged, answer_logprobs(model, line), rtol=0, atol=2e-3)
            ratio = (own - self.sampled.setdefault(id(line), own.detach())).exp()
            total -= torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).sum()
            if self.beta:
                with torch.no_grad():
                    theirs = answer_logprobs(self.reference, line, self.temperature)
                divergence += (((theirs - own).exp() - (theirs - own) - 1) * ratio).sum()
        tokens = sum(len(line["completion_ids"]) for line in lines)
        self.divergences.append(float(torch.as_tensor(divergence).detach()) / tokens)
        return (total + self.beta * divergence) / tokens


def replay(model, output, recipe, loss, iterations=1):
    steps = [lines for lines in batches_of(output) for _ in range(iterations)]
    return oracle.train(model, steps, oracle.Recipe(**vars(recipe) | {"batch": 1}), loss)


def assert_follows(run, expected):
    """The parity bounds. A policy loss may be near 0, so its bound is an absolute one."""
    ours = oracle.trajectory_of(run)
    torch.testing.assert_close(ours.losses, expected.losses, rtol=1e-4, atol=1e-5)
    ours.losses = expected.losses = [1]
    if (run.output / "adapter").exists():
        ours.weights = {n.replace(".weight", ".default.weight"): w for n, w in ours.weights.items()}
    oracle.assert_matches(ours, expected)
