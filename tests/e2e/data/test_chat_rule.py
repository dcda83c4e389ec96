"""Random chats on random templates: each answer is trained once, after inference's prompt."""

import itertools
import json
import random
from dataclasses import dataclass

import chat_oracle
import pytest
import tokenizer_styles
import tokenizers
import transformers


@dataclass
class Style:
    """A model-written template, put together from what real ones do."""

    loop: str
    ending: str
    reasoning: str
    system: str
    calls: str
    opens_reasoning: bool
    trailer: str

    @staticmethod
    def random(rng):
        reasoning = rng.choice(["kept", "since the question", "field", "stripped"])
        loop = rng.choice(["plain", "index", "macro", "collected"])
        return Style(
            loop=loop,
            ending=rng.choice(["<end>", "<end>\n", "</r><end>", "[end]\n"]),
            reasoning=reasoning,
            system=rng.choice(["in place", "first", "last question"]),
            calls=rng.choice(["object", "text", "numbered"]),
            opens_reasoning=reasoning in ("field", "stripped") and rng.random() < 0.5,
            trailer=rng.choice(["", "", "<eos>"]) if loop != "collected" else "",
        )

    def source(self):
        inline = "m.content.split('</think>')"
        said = {
            "kept": "{{ m.content }}",
            "since the question": f"{{{{ m.content if i > s.asked else {inline}[-1] | trim }}}}",
            "field": "{% if m.thinking %}{{ '<think>\n' + m.thinking + '\n</think>\n\n' }}"
            "{% endif %}{{ m.content }}",
            "stripped": f"{{{{ {inline}[-1] | trim }}}}",
        }[self.reasoning]
        call = {
            "object": "{{ c.function.name }}{{ c.function.arguments | tojson }}",
            "text": "{{ c.function.name + c.function.arguments }}",
            "numbered": "{% set s.calls = s.calls + 1 %}#{{ s.calls }} "
            "{{ c.function.name }}{{ c.function.arguments | tojson }}",
        }[self.calls]
        rules = "{% if messages[0].role == 'system' %}{{ messages[0].content }}|{% endif %}"
        moved = "{% if i == s.asked %}" + rules + "{% endif %}"
        turn = (
            f"{{% if m.role != 'system' or {self.system == 'in place'} %}}<go>{{{{ m.role }}}}:"
            + moved * (self.system == "last question")
            + f"{{% if m.role == 'assistant' %}}{said}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
            + f"{{% for c in m.tool_calls or [] %}}<call>{call}</call>{{% endfor %}}"
            + f"{{{{ {self.ending!r} }}}}{{% endif %}}"
        )
        macro = "{% macro turn(m, i) %}" + turn + "{% endmacro %}"
        each = "{% for m in messages %}"
        loop = {
            "plain": each + "{% set i = loop.index0 %}" + turn + "{% endfor %}",
            "index": "{% for i in range(messages | length) %}{% set m = messages[i] %}"
            + (turn + "{% endfor %}"),
            "macro": macro + each + "{{ turn(m, loop.index0) }}{% endfor %}",
            "collected": (macro + each)
            + "{% set s.text = s.text ~ turn(m, loop.index0) %}{% endfor %}{{ s.text }}",
        }[self.loop]
        opening = "<go>assistant:" + "<think>\n" * self.opens_reasoning
        return (
            "{% set s = namespace(asked=-1, calls=0, text='') %}"
            + (each + "{% if m.role == 'user' %}{% set s.asked = loop.index0 %}{% endif %}")
            + "{% endfor %}<bos>"
            + rules * (self.system == "first")
            + loop
            + f"{{{{ {opening!r} if add_generation_prompt else {self.trailer!r} }}}}"
        )

    def message(self, turn):
        """The turn as a message, in the one format that this template takes."""
        message = {"role": turn["role"], "content": turn["text"], "weight": turn["weight"]}
        if turn["reasoning"] and self.reasoning == "field":
            message["thinking"] = turn["reasoning"]
        elif turn["reasoning"]:
            message["content"] = f"<think>\n{turn['reasoning']}\n</think>\n\n{turn['text']}"
        encoded = json.dumps if self.calls == "text" else dict
        message["tool_calls"] = [
            {"function": {"name": name, "arguments": encoded(arguments)}}
            for name, arguments in turn["calls"]
        ]
        return message

    def answer(self, turn, calls_before):
        reasoning = f"<think>\n{turn['reasoning']}\n</think>\n\n"
        text = reasoning.removeprefix("<think>\n" * self.opens_reasoning)
        text = text * bool(turn["reasoning"] or self.opens_reasoning) + turn["text"]
        for number, (name, arguments) in enumerate(turn["calls"], calls_before + 1):
            label = f"#{number} " * (self.calls == "numbered")
            text += f"<call>{label}{name}{json.dumps(arguments)}</call>"
        return text + (self.ending.strip() if "<end>" in self.ending else self.ending + "<eos>")


def random_turns(rng, answers):
    """Few words, so that turns repeat each other and the template's own."""

    def words():
        vocabulary = ["the tide", "end", "assistant", "42", "user:", "潮", "<b>", "ebb\nflood"]
        return " ".join(rng.choices(vocabulary, k=rng.randint(1, 3)))

    def turn(role, text=None, reasoning="", calls=(), weight=1):
        text = words() if text is None else text
        return {
            "role": role,
            "text": text,
            "reasoning": reasoning,
            "calls": calls,
            "weight": weight,
        }

    thinks = rng.choice([0, 0.1, 0.7])
    turns = [turn("system")] * rng.randint(0, 1)
    for _ in range(answers):
        calls = [("tide", {"port": f"p{i}"}) for i in range(rng.choice([0, 0, 1, 2]))]
        if not turns or turns[-1]["role"] != "tool":
            turns.append(turn("user"))
        text = rng.choice(["", words()]) if calls else None
        reasoning = words() * (rng.random() < thinks)
        turns.append(turn("assistant", text, reasoning, calls, int(rng.random() < 0.9)))
        turns += [turn("tool") for _ in calls]
    return turns


@pytest.fixture(scope="module", params=["llama3", "mistral"])
def folder(request, tmp_path_factory):
    tokenizer = tokenizer_styles.trained(request.param)
    tokenizer.add_special_tokens(["<bos>", "<eos>", "<go>", "<end>", "</r>"])
    tokenizer.add_tokens(["<think>", "</think>", "<call>", "</call>"])
    decoders = tokenizers.decoders
    tokenizer.decoder = decoders.ByteLevel()
    if request.param == "mistral":
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps)
    folder = tmp_path_factory.mktemp(request.param)
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")
    fast.save_pretrained(folder)
    return folder


def check_random_chats(folder, seed, count):
    rng = random.Random(seed)
    cases = []
    for _ in range(count):
        style, turns = Style.random(rng), random_turns(rng, rng.choice([1, 2, 3, 5, 24]))
        record = {"template": style.source(), "messages": [style.message(t) for t in turns]}
        cases.append((style, turns, record))

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    results = chat_oracle.samples_of(folder, [record for *_, record in cases])
    for (style, turns, record), result in zip(cases, results, strict=True):
        assert "error" not in result, (style, turns)
        trained = chat_oracle.trained_in(tokenizer, result["samples"])
        prompts = chat_oracle.prompts_of(tokenizer, record)
        calls_before = [0, *itertools.accumulate(len(turn["calls"]) for turn in turns)]
        places = chat_oracle.trained_places(record["messages"])
        answers = [style.answer(turns[at], calls_before[at]) for at in places]
        assert [t.prompt for t in trained] == prompts, style
        assert [t.answer for t in trained] == answers, style

        texts = [p + a.removesuffix("<eos>") for p, a in zip(prompts, answers, strict=True)]
        fresh = [i for i, p in enumerate(prompts) if i == 0 or not p.startswith(texts[i - 1])]
        assert len(result["samples"]) == max(len(fresh), 1), style
        for i in fresh:
            assert trained[i].prompt_ids == tokenizer.encode(prompts[i], add_special_tokens=False)


def test_random_chats_obey_the_rule(folder):
    check_random_chats(folder, seed=0, count=120)


@pytest.mark.full
def test_many_random_chats_obey_the_rule(folder):
    check_random_chats(folder, seed=1, count=1500)
