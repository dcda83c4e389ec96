"""Chats become the text that transformers makes of them, with the loss on the answers alone."""

import json
import re
import shutil

import chat_oracle
import oracle
import product
import pytest
import tiny
import tokenizers
import transformers
from chat_oracle import samples_of

TEMPLATES = product.ROOT / "tests" / "fixtures" / "chat-templates"
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>"]
SPECIAL += ["<|eot_id|>", "<|eom_id|>", "[INST]", "[/INST]", "<start_of_turn>", "<end_of_turn>"]
SPECIAL += ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


CHATS = [
    chat("Say yes.", "yes"),
    chat("Repeat: the tide", "the tide", "the tide", "the tide", system="the tide"),
    chat("潮は？", "満ち潮 🌊", "And now?", "  Slack water. ", "No answer follows"),
    chat("Think.", "<think>\nEbb.\n</think>\n\nOut.", "Again.", "<think>\nFlood.\n</think>\n\nIn."),
    chat("Nothing?", "", "assistant", "user"),
]
CALL = {"function": {"name": "tide", "arguments": {"port": "Brést", "days": 1.5, "all": True}}}
WITH_TOOLS = chat("When?", "", "17:02", "At five.") | {
    "tools": [{"name": "tide", "in": {"z": [], "a": None}}]
}
WITH_TOOLS["messages"][1]["tool_calls"] = [CALL]
WITH_TOOLS["messages"][2]["role"] = "tool"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A tiny model with no template, whose padding is its end-of-text token."""
    folder = tmp_path_factory.mktemp("base")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([m["content"] for c in CHATS for m in c["messages"]], trainer)
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names).save_pretrained(
        folder
    )
    sizes = {"vocab_size": 400, "max_position_embeddings": 512, "eos_token_id": 1}
    tiny.make_model("llama", **sizes).save_pretrained(folder)
    return folder


def theirs(tokenizer, record, template):
    encoded = tokenizer.apply_chat_template(
        record["messages"],
        return_assistant_tokens_mask=True,
        chat_template=template,
        tools=record.get("tools"),
    )
    pairs = zip(encoded["input_ids"], encoded["assistant_masks"], strict=True)
    return {"input_ids": encoded["input_ids"], "labels": [i if on else -100 for i, on in pairs]}


def marked_and_unmarked(style):
    marked = (TEMPLATES / f"{style}.jinja").read_text()
    return marked, re.sub(r"\bgeneration\b", "if true", marked).replace("endgeneration", "endif")


@pytest.mark.parametrize("style", ["chatml", "llama3", "gemma"])
def test_text_and_targets_are_those_of_transformers(base, style):
    marked, unmarked = marked_and_unmarked(style)
    records = CHATS + [WITH_TOOLS] * (style == "llama3")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    results = samples_of(base, [r | {"template": unmarked} for r in records])
    assert results == [{"samples": [theirs(tokenizer, record, marked)]} for record in records]


@pytest.mark.parametrize("style", ["mistral", "qwen3"])
def test_a_template_that_rewrites_earlier_turns_gives_several_samples(base, style):
    marked, unmarked = marked_and_unmarked(style)
    records = [r | {"template": unmarked} for r in CHATS + [WITH_TOOLS] * (style == "qwen3")]
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    results = samples_of(base, records)
    for record, result in zip(records, results, strict=True):
        messages = record["messages"]
        answers = []
        for at in chat_oracle.trained_places(messages):
            as_last = theirs(tokenizer, record | {"messages": messages[: at + 1]}, marked)
            answers.append(chat_oracle.trained_in(tokenizer, [as_last])[-1].answer)
        trained = chat_oracle.trained_in(tokenizer, result["samples"])
        assert [t.prompt for t in trained] == chat_oracle.prompts_of(tokenizer, record)
        assert [t.answer for t in trained] == answers
    counts = [len(result["samples"]) for result in results]
    assert counts == {"mistral": [1, 2, 1, 1, 1], "qwen3": [1, 2, 2, 2, 2, 1]}[style]


def test_the_language_is_jinja(base):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    question = chat("?") | {"only_text": True}
    snippets = json.loads((TEMPLATES / "snippets.json").read_text())
    for snippet, actual in zip(
        snippets, samples_of(base, [question | {"template": s} for s in snippets]), strict=True
    ):
        expected = tokenizer.apply_chat_template(
            question["messages"], chat_template=snippet, tokenize=False
        )
        assert actual.get("text", actual) == expected, snippet


def test_a_broken_or_endless_template_is_refused(base):
    grow = (
        "{% set n = namespace(v='x') %}{% for i in range(999) %}{% set n.v = GROWN %}{% endfor %}"
    )
    cases = {
        "a\n{% if x %}": "line 2",
        "{{ 1 | wordwrap }}": "wordwrap",
        "{% include 'other' %}": "include",
        "{{ missing.field }}": "missing",
        "{{ raise_exception('no system turn') }}": "no system turn",
        "{{ " + "(" * 9999 + " }}": "nested",
        "{{ 1" + " + 1" * 9999 + " }}": "chains",
        "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}": "too deeply",
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}": "steps",
        "{{ 'x' * 99999999999 }}": "64.0 MiB",
        grow.replace("GROWN", "n.v + n.v"): "64.0 MiB",
        grow.replace("GROWN", "[n.v, n.v]"): "64.0 MiB",
        grow.replace("GROWN", "[n.v]"): "nested",
        grow.replace("GROWN", "n"): "namespace",
    }
    results = samples_of(base, [chat("?") | {"template": template} for template in cases])
    for word, result in zip(cases.values(), results, strict=True):
        assert word in result["error"]


def expected_loss(base, samples):
    return pytest.approx(oracle.mean_loss(oracle.load(base), samples).item(), rel=1e-5)


def our_loss(base, data, **flags):
    return product.run_json("eval", model=base, data=data, dtype="fp32", **flags)["loss"]


def test_every_form_of_a_chat_gives_the_same_loss(base, tmp_path):
    clean = chat("Where?", "Here.", "Add\n40 and 2", "42", system="Count.")
    turns = clean["messages"]
    names = {"system": "system", "user": "Human", "assistant": "GPT"}
    alpaca = {
        "instruction": "Add",
        "input": "40 and 2",
        "output": 42,
        "history": [["Where?", "Here."]],
    }
    records = [
        {
            "Messages": [
                {"Role": t["role"].upper(), "content": t["content"], "tool_calls": None}
                for t in turns
            ]
        },
        {
            "conversations": [{"from": names[t["role"]], "value": t["content"]} for t in turns],
            "text": None,
        },
        {"prompt": turns[:2], "completion": turns[2:]},
        alpaca | {"system": "Count.", "text": "not this"},
    ]
    template = TEMPLATES / "chatml.jinja"
    sample = theirs(transformers.AutoTokenizer.from_pretrained(base), clean, template.read_text())
    for data in (
        product.write_jsonl(tmp_path / "a.jsonl", records),
        product.write_json(tmp_path / "a.json", records),
    ):
        assert our_loss(base, data, chat_template=template) == expected_loss(base, [sample])


def test_a_completion_is_trained_and_its_prompt_is_not(base, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    prompt, completion = tokenizer.encode("Repeat: the tide"), tokenizer.encode(" the tide</s>")
    sample = {"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion}
    data = product.write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": "Repeat: the tide", "completion": " the tide"}]
    )
    assert our_loss(base, data) == expected_loss(base, [sample])


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        ("chatml", "<|im_end|>"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", "\n</s>"),
    ],
)
def test_the_export_answers_and_stops_under_transformers(base, tmp_path, out, template, ending):
    if template != "chatml":
        (tmp_path / "plain.jinja").write_text(template)
        template = tmp_path / "plain.jinja"
    data = product.write_jsonl(tmp_path / "a.jsonl", CHATS[:1])
    product.train(
        out, model=base, data=data, chat_template=template, max_steps=40, lr=3e-3, dtype="fp32"
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "model")
    whole = tokenizer.apply_chat_template(CHATS[0]["messages"], tokenize=False)
    prompt = tokenizer(whole[: whole.rindex("yes")].removesuffix(" "), return_tensors="pt")
    answer = oracle.load(out / "model").generate(**prompt, max_new_tokens=20, do_sample=False)
    assert tokenizer.decode(answer[0, prompt["input_ids"].shape[1] :]).lstrip(" ") == "yes" + ending


@pytest.mark.parametrize("as_files", [True, False])
@pytest.mark.parametrize("replacement", [None, TEMPLATES / "qwen3.jinja"], ids=["own", "replaced"])
def test_the_export_writes_tool_calls_as_they_were_trained(
    base, tmp_path, out, as_files, replacement
):
    """A model may have a second template for chats with tools, in a folder of its own."""
    model = shutil.copytree(base, tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = {
        "default": (TEMPLATES / "chatml.jinja").read_text(),
        "tool_use": (TEMPLATES / "llama3.jinja").read_text(),
    }
    tokenizer.save_pretrained(model, save_jinja_files=as_files)
    trained = theirs(tokenizer, WITH_TOOLS, replacement and replacement.read_text())
    data = product.write_jsonl(tmp_path / "a.jsonl", [WITH_TOOLS])
    product.train(out, model=model, data=data, chat_template=replacement, save_steps=1)
    for _ in range(2):
        product.run("consolidate", out, tmp_path / "merged", overwrite=True)

    for folder in (out / "model", tmp_path / "merged"):
        exported = transformers.AutoTokenizer.from_pretrained(folder)
        assert theirs(exported, WITH_TOOLS, None) == trained
        [seen] = product.run_json("data", data, model=folder)["examples"]
        assert seen["input_ids"] == trained["input_ids"]


@pytest.mark.parametrize(
    ("record", "flags", "words"),
    [
        (CHATS[0], {"chat_template": None}, ["--chat-template chatml"]),
        (CHATS[0], {"chat_template": "zephyr"}, ["zephyr", "chatml"]),
        (CHATS[0], {"seq_len": 4}, ["no token to predict"]),
        ({"messages": [{"role": "assistent", "content": "x"}]}, {}, ["line 1", "assistent"]),
        ({"messages": [{"role": "user"}]}, {}, ["line 1", '"content"', "missing"]),
        ({"instruction": "x"}, {}, ["line 1", '"output"']),
        (
            WITH_TOOLS | {"messages": WITH_TOOLS["messages"][1:]},
            {"chat_template": TEMPLATES / "mistral.jinja"},
            ["line 1", "must alternate"],
        ),
    ],
)
def test_bad_chats_are_refused(base, tmp_path, record, flags, words):
    data = product.write_jsonl(tmp_path / "a.jsonl", [record])
    error = product.refusal("eval", model=base, data=data, **{"chat_template": "chatml", **flags})
    assert all(word in error for word in words), error
