"""The formats of chats, and what templates can and cannot write. The data is model-written."""

import json

import chat_oracle
import letters
import product
import pytest
import transformers
from letters import template


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return letters.save(tmp_path_factory.mktemp("letters"), positions=10**6)


@pytest.fixture(scope="module")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


def user(content="When?"):
    return {"role": "user", "content": content}


def assistant(content="Noon.", **fields):
    return {"role": "assistant", "content": content, **fields}


def chat(*messages, **fields):
    return {"messages": list(messages), **fields}


def trained(model, tokenizer, records, source):
    results = chat_oracle.samples_of(model, [r | {"template": source} for r in records])
    assert all("samples" in result for result in results), results
    found = [chat_oracle.trained_in(tokenizer, result["samples"]) for result in results]
    return [[(t.prompt, t.answer) for t in turns] for turns in found]


def assert_all_train(model, tokenizer, records, source, clean, answers):
    """`clean` is the chat as the template takes it, from which transformers makes the prompts."""
    prompts = chat_oracle.prompts_of(tokenizer, clean | {"template": source})
    expected = list(zip(prompts, answers, strict=True))
    assert trained(model, tokenizer, records, source) == [expected] * len(records)


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content | trim }}",
        "{{ m.content if m.content is string }}",
        "{% for part in m.content %}{{ part.text }}{% endfor %}",
    ],
)
def test_content_as_parts(model, tokenizer, body):
    def parts(text, key="text"):
        return [{"type": "text", key: text[:2]}, {"type": "text", key: text[2:]}]

    as_text = chat(user(), assistant())
    as_parts = chat(user(parts("When?")), assistant(parts("Noon.")))
    records = [as_text, as_parts, chat(user(parts("When?", "value")), assistant(["No", "on."]))]
    clean = as_parts if "part" in body else as_text
    assert_all_train(model, tokenizer, records, template(body), clean, ["Noon.<end>"])


FUNCTION = {"name": "tide", "arguments": {"port": "Brést", "gauge": 2**64 + 1}}
ARGUMENTS = json.dumps(FUNCTION["arguments"], ensure_ascii=False)
AS_TEXT = FUNCTION | {"arguments": ARGUMENTS}
RESULT = {"role": "tool", "content": '{"m": 5}'}


def calling(turn, result=RESULT):
    return chat(user(), turn, result, assistant())


CALLS = [
    calling(assistant("", tool_calls=[{"type": "function", "function": FUNCTION}])),
    calling(assistant(None, tool_calls=[{"id": "c1", "type": "function", "function": AS_TEXT}])),
    calling({"role": "assistant", "tool_calls": json.dumps([FUNCTION])}),
    calling(assistant(None, function_call=AS_TEXT), {"role": "function", "content": {"m": 5}}),
    calling(assistant([{"type": "tool_call", "value": json.dumps(FUNCTION)}])),
    calling(
        {"from": "function_call", "value": json.dumps(FUNCTION)},
        {"from": "observation", "value": RESULT["content"]},
    ),
]
EACH_CALL = "{% for c in m.tool_calls or [] %}"
OBJECTS = EACH_CALL + "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
CALL_BODIES = {
    "objects": "{{ m.content }}" + OBJECTS,
    "text": "{{ m.content + '' }}" + OBJECTS.replace(" }}{{", " +").replace(" | tojson", ""),
    "flat": "{{ m.content }}" + OBJECTS.replace("c.function", "c"),
    "null": "{% if m.content is none %}" + OBJECTS + "{% else %}{{ m.content }}{% endif %}",
    "ids": "{% if m.role == 'tool' and m.tool_call_id != messages[1].tool_calls[0].id or "
    "m.tool_calls and m.tool_calls[0].id | length != 9 %}{{ raise_exception('id') }}{% endif %}"
    "{{ m.content }}" + OBJECTS,
}


@pytest.mark.parametrize("wanted", CALL_BODIES)
def test_tool_calls_reach_a_template_in_the_form_that_it_takes(model, tokenizer, wanted):
    function = AS_TEXT if wanted == "text" else FUNCTION
    call = function if wanted == "flat" else {"id": "123456789", "function": function}
    turn = assistant(None if wanted == "null" else "", tool_calls=[call])
    clean = calling(turn, RESULT | {"tool_call_id": "123456789"})
    answers = [f"tide{ARGUMENTS}<end>", "Noon.<end>"]
    assert_all_train(model, tokenizer, CALLS, template(CALL_BODIES[wanted]), clean, answers)


REASONING = "<think>\nMoon.\n</think>\n\n"
THINKING = [
    chat(user(), assistant(REASONING + "Noon.")),
    chat(user(), assistant(reasoning_content="Moon.")),
    chat(user(), assistant(thinking="Moon.", reasoning=None)),
    chat(user(), assistant([{"type": "reasoning", "value": "Moon."}, "Noon."])),
]
STRIPS = template("{{ m.content.split('</think>')[-1] }}")
OPENS = STRIPS.replace("assistant:", "assistant:<think>\n")
CLOSES = STRIPS.replace("assistant:", "assistant:<think>\n{{ '</think>' if not enable_thinking }}")
FIELD = "{% if m.reasoning %}{{ '<think>\n' + m.reasoning + '\n</think>\n\n' }}{% endif %}"


@pytest.mark.parametrize("source", [template(FIELD + "{{ m.content }}"), STRIPS, OPENS])
def test_reasoning_is_trained(model, tokenizer, source):
    answer = REASONING.removeprefix("<think>\n" * (source == OPENS)) + "Noon.<end>"
    assert_all_train(model, tokenizer, THINKING, source, THINKING[0], [answer])


@pytest.mark.parametrize("reasoning", ["end", "Brést"])
def test_reasoning_is_trained_though_the_tool_call_repeats_it(model, tokenizer, reasoning):
    source = template(
        "{{ m.content.split('</think>')[-1] | trim }}{% for c in m.tool_calls or [] %}"
        "{{ c.function.name }} {{ c.function.arguments.port }}{% endfor %}"
    )
    said = f"<think>\n{reasoning}\n</think>\n\n"
    records = [
        chat(user(), assistant(said, tool_calls=[{"function": FUNCTION}])),
        chat(user(), assistant("", reasoning=reasoning, tool_calls=[{"function": FUNCTION}])),
    ]
    assert_all_train(model, tokenizer, records, source, records[0], [said + "tide Brést<end>"])


@pytest.mark.parametrize(
    ("source", "answer"), [(OPENS, "\n</think>\n\nNoon.<end>"), (CLOSES, "Noon.<end>")]
)
def test_an_answer_goes_on_from_the_reasoning_that_its_prompt_begins(
    model, tokenizer, source, answer
):
    record = chat(user(), assistant(), user(), assistant())
    assert_all_train(model, tokenizer, [record], source, record, [answer] * 2)


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_developer_is_the_system_where_the_template_has_no_such_role(model, tokenizer, role):
    source = template().replace(
        "messages", f"messages if m.role in ['user', 'assistant', '{role}']"
    )
    given, clean = (
        chat({"role": name, "content": "Be brief."}, user(), assistant())
        for name in ("developer", role)
    )
    assert_all_train(model, tokenizer, [given], source, clean, ["Noon.<end>"])


def test_each_way_to_leave_a_turn_untrained(model, tokenizer):
    flags = [{key: False} for key in ("loss", "train", "training", "trainable", "learn")]
    flags += [{"weight": 0}, {"loss_weight": 0.0}, {"loss_mask": 0}, {"step_loss_mask": 0}]
    flags += [{"masked": True}, {"mask": 1}, {"Train": "False"}]
    on = assistant(weight=1.0, masked=False, loss=None)
    records = [chat(user(), assistant("Wrong.", **flag), user("No."), on) for flag in flags]
    assert_all_train(model, tokenizer, records, template(), records[5], ["Noon.<end>"])


def test_a_chat_that_the_assistant_opens(model, tokenizer):
    source = "{{ messages[0].role[0] }}" + template()
    [[first, second]] = trained(
        model, tokenizer, [chat(assistant("Hi."), user(), assistant())], source
    )
    assert first == ("a", "<go>assistant:Hi.<end>")
    assert second == ("a<go>assistant:Hi.<end><go>user:When?<end><go>assistant:", "Noon.<end>")


def test_variables_come_from_the_record_and_then_from_the_flag(model, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ mode }},{{ level }}" + template())
    columns = [None, {"mode": "own", "level": None}, '{"level": 2}']
    records = [chat(user(), assistant(), chat_template_kwargs=column) for column in columns]
    data = product.write_jsonl(tmp_path / "d.jsonl", records)
    flags = {"chat_template": tmp_path / "t.jinja"}
    shown = letters.preview(
        model, data, chat_template_kwargs='{"mode": "all", "level": 1}', **flags
    )
    assert [text.split("<go>")[0] for text in letters.marked(shown)] == ["all,1", "own,1", "all,2"]
    error = product.refusal("data", data, model=model, chat_template_kwargs="mode=all", **flags)
    assert "JSON object" in error


def test_chatml_carries_everything_and_so_does_its_export(model, tmp_path, out):
    tools = [{"type": "function", "function": {"name": "tide"}}]
    turn = assistant("Wait.", reasoning_content="Moon.", tool_calls=[{"function": FUNCTION}] * 2)
    record = calling(turn) | {"tools": tools}
    record["messages"].insert(0, {"role": "system", "content": "Be brief."})
    data = product.write_jsonl(tmp_path / "d.jsonl", [record])
    call = f'\n<tool_call>\n{{"name": "tide", "arguments": {ARGUMENTS}}}\n</tool_call>'
    shown = letters.preview(model, data, chat_template="chatml")
    # Here <|im_end|> is ten tokens, so the end-of-text token follows it.
    assert letters.marked(shown) == [
        "<|im_start|>system\nBe brief.\n\nYou can call these tools:\n<tools>\n"
        f"{json.dumps(tools[0])}\n</tools><|im_end|>\n<|im_start|>user\nWhen?<|im_end|>\n"
        f"<|im_start|>assistant\n⟦{REASONING}Wait.{call}{call}<|im_end|>\n<eos>⟧"
        '<|im_start|>tool\n{"m": 5}<|im_end|>\n<|im_start|>assistant\n⟦Noon.<|im_end|>\n<eos>⟧'
    ]
    product.train(out, model=model, data=data, chat_template="chatml", from_scratch=True)
    exported = transformers.AutoTokenizer.from_pretrained(out / "model")
    found = chat_oracle.trained_in(exported, shown["examples"])
    assert [t.prompt for t in found] == chat_oracle.prompts_of(exported, record)


@pytest.mark.parametrize(
    "opening",
    [
        "{{ '!' if messages | length > 30 }}",
        "{{ '!' if messages[-1].content == 'Question 21' }}",
        "{{ messages | length }}",
    ],
)
def test_a_long_chat_whose_prompts_change_on_the_way(model, tokenizer, opening):
    source = template().replace("assistant:", "assistant:" + opening)
    record = chat(*(m for i in range(40) for m in (user(f"Question {i}"), assistant())))
    assert_all_train(model, tokenizer, [record], source, record, ["Noon.<end>"] * 40)


ONLY_FIRST = "{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}"
TWO_CALLS = calling(assistant("", tool_calls=[{"function": FUNCTION}] * 2))
WITH_TEXT = calling(assistant("I will look at the tide.", tool_calls=[{"function": FUNCTION}]))
NO_TOOLS = template(CALL_BODIES["objects"]).replace("messages", "messages if m.role != 'tool'")
REFUSED = {
    "call": (template(), CALLS[1], "the tool call of turn 2", "--chat-template chatml"),
    "call, named in the text": (template(), WITH_TEXT, "the tool call of turn 2"),
    "call, named in the marks": (
        template(),
        calling(assistant("", tool_calls=[{"function": FUNCTION | {"name": "end"}}])),
        "the tool call of turn 2",
    ),
    "second call, named in the marks": (
        template(ONLY_FIRST),
        calling(assistant("", tool_calls=[{"function": FUNCTION | {"name": "end"}}] * 2)),
        "all 2 tool calls",
    ),
    "weight of a part": (
        template(),
        chat(user(), assistant([{"text": "No.", "weight": 0}])),
        "part",
    ),
    "mask of turns": (template(), chat(user(), assistant(), loss_mask=[0, 0]), "loss_mask"),
    "two systems": (
        template(),
        chat({"role": "system", "content": "Terse."}, user(), assistant(), system="Kind."),
        "system turn",
    ),
    "tool_use": (template(), chat(user(), assistant([{"type": "tool_use"}])), "tool_calls"),
    "second call": (template(ONLY_FIRST), TWO_CALLS, "all 2 tool calls"),
    "text": (
        template(CALL_BODIES["null"].replace("content is none", "tool_calls")),
        WITH_TEXT,
        "text",
    ),
    "text, said in the marks": (
        template(CALL_BODIES["null"].replace("content is none", "tool_calls")),
        calling(assistant("end", tool_calls=[{"function": FUNCTION}])),
        "the text beside the tool calls",
    ),
    "reasoning, said in the call": (
        template(CALL_BODIES["objects"]),
        calling(assistant("", reasoning="Brést", tool_calls=[{"function": FUNCTION}])),
        "the reasoning of turn 2",
    ),
    "result": (NO_TOOLS, calling(CALLS[0]["messages"][1], RESULT | {"content": "e"}), "turn 3"),
    "reasoning": (template(), THINKING[1], "the reasoning of turn 2", "--chat-template chatml"),
    "thinking off": (CLOSES, THINKING[0], "enable_thinking"),
    "image": (template(), chat(user([{"type": "image_url"}]), assistant()), "image_url"),
    "images": (template(), chat(user("<image>"), assistant(), images=["a.png"]), '"images"'),
    "weight": (template(), chat(user(), assistant(weight=0.5)), "0.5"),
    "arguments": (
        template(),
        chat(user(), assistant(function_call={"name": "f", "arguments": "{"})),
        "JSON",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_written_is_refused(model, tmp_path, name):
    source, record, *words = REFUSED[name]
    (tmp_path / "t.jinja").write_text(source)
    data = product.write_jsonl(tmp_path / "d.jsonl", [chat(user(), assistant()), record])
    error = product.refusal("data", data, model=model, chat_template=tmp_path / "t.jinja")
    assert all(word in error for word in ["d.jsonl, line 2", *words]), error


def call_with(key):
    return chat(user(), assistant("", tool_calls=[{"name": "tide", key: {"port": "Brest"}}]))


@pytest.mark.parametrize(
    ("record", "usual"),
    [
        (call_with("args"), call_with("arguments")),
        (call_with("input"), call_with("arguments")),
        (chat(user(), assistant(None, refusal="No.")), chat(user(), assistant("No."))),
        (chat(user(), completion="No."), chat(user(), assistant("No."))),
        (
            chat(user(), assistant(label=False), user(), assistant("No.")),
            chat(user(), assistant(weight=0), user(), assistant("No.")),
        ),
    ],
)
def test_other_message_formats_give_the_same_samples(model, tmp_path, record, usual):
    data = product.write_jsonl(tmp_path / "d.jsonl", [record, usual])
    first, second = product.run_json("data", data, model=model, chat_template="chatml")["examples"]
    assert first == second
