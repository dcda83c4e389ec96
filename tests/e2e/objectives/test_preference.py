"""DPO, IPO and SimPO, against plain PyTorch with a frozen copy, and against TRL."""

import json
import math
import random
import shutil
from dataclasses import replace

import gpus
import letters
import matrix
import oracle
import product
import pytest
import tiny
import torch
import transformers
from torch.nn.functional import logsigmoid

datasets = pytest.importorskip("datasets")
peft = pytest.importorskip("peft")
trl = pytest.importorskip("trl")

RECIPE = oracle.Recipe(steps=4, batch=12, lr=1e-3)
SIDES = ("chosen", "rejected")


def make_pairs(count, seed=0):
    draw = random.Random(seed)

    def ids(most):
        return draw.choices(range(3, tiny.VOCABULARY), k=draw.randint(1, most))

    return [
        {"prompt_ids": ids(9), "chosen_ids": ids(14), "rejected_ids": ids(14)} for _ in range(count)
    ]


PAIRS = make_pairs(25)  # an epoch's last step has one, so some rank has none


@pytest.fixture
def data(tmp_path):
    return product.write_jsonl(tmp_path / "pairs.jsonl", PAIRS)


def scores(model, pairs):
    def score(prompt, answer):
        logits = model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        return logits.float().log_softmax(1)[range(len(answer)), answer].sum()

    return torch.stack(
        [torch.stack([score(p["prompt_ids"], p[f"{side}_ids"]) for side in SIDES]) for p in pairs]
    )


class Objective:
    """A preference loss, with the papers' formulas and TRL's defaults."""

    def __init__(self, name, reference):
        self.name, self.reference, self.margins = name, reference, []

    def __call__(self, model, pairs):
        lengths = torch.tensor([[len(pair[f"{side}_ids"]) for side in SIDES] for pair in pairs])
        own = scores(model, pairs)
        with torch.no_grad():
            before = scores(self.reference, pairs)
        rewards = 2 * own / lengths if self.name == "simpo" else 0.1 * (own - before)
        margins = rewards[:, 0] - rewards[:, 1]
        self.margins.append(margins.detach())
        if self.name == "ipo":
            gains = (own - before) / lengths
            return ((gains[:, 0] - gains[:, 1] - 1 / (2 * 0.1)) ** 2).mean()
        return -logsigmoid(margins - (0.5 if self.name == "simpo" else 0)).mean()


def assert_follows(run, expected, objective):
    assert run.column("loss") == pytest.approx(expected.losses, rel=1e-4)
    assert run.column("grad_norm") == pytest.approx(expected.norms, rel=1e-4)
    assert run.column("reward_margin") == pytest.approx(
        [m.mean().item() for m in objective.margins], abs=1e-4
    )
    assert run.column("reward_accuracy") == pytest.approx(
        [(m > 0).float().mean().item() for m in objective.margins]
    )
    assert run.column("samples") == [len(m) for m in objective.margins]


def with_adapter(folder, base):
    """Saves a non-zero adapter, so the starting model is not its base. Returns its loader."""
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5
    )
    peft.get_peft_model(oracle.load(base), config).save_pretrained(folder)
    return lambda: peft.PeftModel.from_pretrained(
        oracle.load(base), folder, is_trainable=True
    ).eval()


LAYOUTS = {
    "stage 0": {"stage": 0, "nproc": 2, "pass_tokens": 0, "micro_batch": 2},
    "stage 1": {"stage": 1, "nproc": 1, "head_rows": 5},
    "stage 2": {"stage": 2, "nproc": 3, "pass_tokens": 40},
    "offload": {
        "nproc": 2,
        "recompute": True,
        "tile_tokens": 30,
        "settings": product.offloaded("cpu", "cpu"),
    },
    "sequence": {"nproc": 4, "pass_tokens": 40, "settings": {product.SP: 2}},
    "tensor": {
        "nproc": 3,
        "head_rows": 16,
        "settings": {product.TP: 3, "tensor_parallel.tp_grain_size": 1},
    },
}


@pytest.mark.gpu
@matrix.most_pairs(objective=["dpo", "ipo", "simpo"], layout=list(LAYOUTS), lora=[False, True])
def test_each_objective_on_each_layout_and_resumed_on_another(
    harness, data, tmp_path, out, objective, layout, lora
):
    load = (
        with_adapter(tmp_path / "sft", harness.model())
        if lora
        else lambda: oracle.load(harness.model())
    )
    loss = Objective(objective, load())
    expected = oracle.train(load(), PAIRS, RECIPE, loss)
    flags = {
        "data": data,
        "objective": objective,
        "adapter": lora and tmp_path / "sft",
        "save_steps": 2,
    }
    # The second part takes a pair that the first had no need to score.
    harness.train(out, recipe=replace(RECIPE, steps=2), **flags, **LAYOUTS[layout])
    assert_follows(
        harness.train(out, recipe=RECIPE, resume="auto", nproc=2, **flags), expected, loss
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", matrix.quick_ones_of(["gemma2", "gptj", "qwen3-moe", "gpt2"], quick=["gemma2", "gptj"])
)
def test_other_heads(harness, data, out, name):
    loss = Objective("dpo", oracle.load(harness.model(name)))
    expected = oracle.train(oracle.load(harness.model(name)), PAIRS, RECIPE, loss)
    assert_follows(
        harness.train(out, name, RECIPE, data=data, objective="dpo", nproc=2, head_rows=7),
        expected,
        loss,
    )


@gpus.needed
def test_on_simulated_gpus_with_another_reference(harness, data, out):
    other = harness.model("phi3")
    loss = Objective("dpo", oracle.load(other))
    expected = oracle.train(oracle.load(harness.model()), PAIRS, RECIPE, loss)
    run = harness.train(
        out,
        recipe=RECIPE,
        data=data,
        objective="dpo",
        reference=other,
        eval_data=data,
        **gpus.flags(2),
    )
    assert_follows(run, expected, loss)
    held_out = loss(oracle.load(out / "model"), PAIRS).item()
    assert run.metrics[-1]["eval_loss"] == pytest.approx(held_out, rel=1e-4)
    result = product.run_json(
        "eval", model=out / "model", data=data, objective="dpo", reference=other, dtype="fp32"
    )
    assert result["loss"] == pytest.approx(held_out, rel=1e-4)
    assert result["reward_margin"] == pytest.approx(loss.margins[-1].mean().item(), abs=1e-4)


@pytest.mark.gpu
def test_in_16_bits_the_start_is_level_and_a_resume_is_identical(harness, data, tmp_path):
    flags = {"data": data, "objective": "dpo", "save_steps": 1, "nproc": 2, "no_shuffle": False}
    recipe = replace(RECIPE, dtype="bf16")
    whole = harness.train(tmp_path / "whole", recipe=recipe, **flags)
    assert whole.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    harness.train(tmp_path / "parts", recipe=replace(recipe, steps=1), **flags)
    assert harness.train(tmp_path / "parts", recipe=recipe, resume="auto", **flags).column(
        "loss"
    ) == whole.column("loss")


def test_a_checkpoint_never_stands_in_for_its_reference(harness, data, tmp_path, out):
    flags = {"data": data, "objective": "dpo", "save_steps": 1}
    whole = harness.train(out, recipe=RECIPE, **flags)
    late = out / "checkpoints/step-1"
    again = harness.train(tmp_path / "again", recipe=RECIPE, model=late, resume=late, **flags)
    assert again.column("loss") == whole.column("loss")[1:] and "scoring" not in again.log

    other = product.write_jsonl(tmp_path / "other.jsonl", make_pairs(12, seed=1))
    flags |= {"model": late, "resume": late, "data": other, "restart_data": True, "max_steps": 2}
    assert "Name it with --reference" in product.refusal("train", output=tmp_path / "new", **flags)
    run = product.train(tmp_path / "new", reference=harness.model(), **flags)
    assert run.metrics[0]["reward_margin"] != 0


def turn(role, content):
    return {"role": role, "content": content}


ASK, GOOD, BAD = turn("user", "2+2?"), turn("assistant", "Four"), turn("assistant", "Five")
EARLIER = [turn("user", "Hi"), turn("assistant", "Hello")]
CHAT = "<go>user:2+2?<end><go>assistant:⟦{}<end>⟧"
LONGER = "<go>user:Hi<end><go>assistant:Hello<end>" + CHAT


@pytest.fixture(scope="module")
def byte_model(tmp_path_factory):
    return letters.save(tmp_path_factory.mktemp("letters"), weights=True)


@pytest.mark.parametrize(
    ("record", "form"),
    [
        ({"prompt": "2+2?", "chosen": "Four", "rejected": "Five"}, "<bos>2+2?⟦{}<eos>⟧"),
        ({"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]}, CHAT),
        ({"prompt": "2+2?", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]}, CHAT),
        ({"chosen": [*EARLIER, ASK, GOOD], "rejected": [*EARLIER, ASK, BAD]}, LONGER),
        ({"instruction": "2+2?", "input": "", "chosen": "Four", "rejected": "Five"}, CHAT),
        (
            {
                "conversations": [
                    {"from": "human", "value": "Hi"},
                    {"from": "gpt", "value": "Hello"},
                    {"from": "human", "value": "2+2?"},
                ],
                "chosen": {"from": "gpt", "value": "Four"},
                "rejected": {"from": "gpt", "value": "Five"},
            },
            LONGER,
        ),
    ],
)
def test_the_forms_of_pairs(byte_model, tmp_path, record, form):
    data = product.write_jsonl(tmp_path / "d.jsonl", [record])
    assert letters.marked(letters.preview(byte_model, data, objective="dpo")) == [
        form.format("Four"),
        form.format("Five"),
    ]
    assert "--objective dpo" in product.refusal("data", data, model=byte_model)


@pytest.mark.parametrize("objective", ["dpo", "ipo"])
def test_against_trl(byte_model, tmp_path, out, objective):
    records = [
        {
            "prompt": [turn("user", f"Say {n}")],
            "chosen": [turn("assistant", str(n) * n)],
            "rejected": [turn("assistant", "No" * (5 - n))],
        }
        for n in range(1, 5)
    ]
    model = shutil.copytree(byte_model, tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, pad_token="<eos>")
    arguments = trl.DPOConfig(
        tmp_path / "trl",
        loss_type="ipo" if objective == "ipo" else "sigmoid",
        per_device_train_batch_size=4,
        max_steps=4,
        learning_rate=1e-3,
        adam_epsilon=1e-8,
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = trl.DPOTrainer(
        oracle.load(model),
        oracle.load(model),
        arguments,
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=tokenizer,
    )
    trainer.train()
    data = product.write_jsonl(tmp_path / "d.jsonl", records)
    run = product.train(
        out,
        model=model,
        data=data,
        objective=objective,
        micro_batch=4,
        max_steps=4,
        lr=1e-3,
        scheduler="linear",
        dtype="fp32",
    )
    for ours, theirs in [
        ("loss", "loss"),
        ("grad_norm", "grad_norm"),
        ("reward_margin", "rewards/margins"),
        ("chosen_reward", "rewards/chosen"),
    ]:
        assert run.column(ours) == pytest.approx(
            [line[theirs] for line in trainer.state.log_history[:4]], rel=1e-4, abs=1e-6
        )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"beta": 0.2}, "it needs --objective"),
        (
            {"objective": "simpo", "reference": "x"},
            "it needs --objective dpo, ipo, grpo or apo_zero",
        ),
        ({"objective": "dpo", "packing": True}, "a pair is one sample"),
        ({"objective": "dpo"}, '"chosen" and "rejected"'),
    ],
)
def test_flags_that_do_not_go_together(harness, out, flags, cause):
    assert cause in product.refusal("train", output=out, **harness.flags(**flags))


def test_a_prompt_under_another_name_is_not_dropped(byte_model, tmp_path):
    record = {"question": "Who?", "chosen": "The cat", "rejected": "The dog"}
    data = product.write_jsonl(tmp_path / "d.jsonl", [record])
    assert "--columns prompt=question" in product.refusal(
        "data", data, model=byte_model, objective="dpo"
    )


def test_a_reference_must_know_the_datas_tokens(byte_model, tmp_path, out):
    record = {"prompt": "Go", "chosen": "<tool>", "rejected": "No"}
    flags = {"data": product.write_jsonl(tmp_path / "d.jsonl", [record]), "objective": "dpo"}
    product.train(out, model=byte_model, add_tokens="<tool>", reference=byte_model, **flags)
    assert '"<tool>", whose id 260' in product.refusal(
        "eval", model=out / "model", reference=byte_model, **flags
    )


def test_the_default_learning_rate_suits_pairs(harness, data, out):
    run = product.train(out, **harness.flags(data=data, objective="dpo", max_steps=1))
    assert run.column("lr") == [trl.DPOConfig.learning_rate]
    assert json.loads((out / "config.json").read_text())["zerotrain"]["no_dropout"]


def test_the_recorded_config_of_a_run_on_an_adapter_with_dropout_runs_again(
    harness, data, tmp_path, out
):
    with_adapter(tmp_path / "sft", harness.model())
    first = product.train(out, model=tmp_path / "sft", data=data, objective="dpo", max_steps=2)
    again = product.train(tmp_path / "again", out / "config.json")
    assert again.column("loss") == first.column("loss")
