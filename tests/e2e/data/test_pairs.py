"""The tokens of a pair's answers, and a text's start and end tokens. The data is model-written."""

import chat_oracle
import letters
import oracle
import product
import pytest
import torch
import transformers


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return letters.save(tmp_path_factory.mktemp("letters"), weights=True)


@pytest.fixture
def write(tmp_path):
    return lambda *records: product.write_jsonl(tmp_path / "data.jsonl", records)


def turn(role, content):
    return {"role": role, "content": content}


RULE, ASK = turn("system", "Be brief"), turn("user", "2+2?")
GOOD, BAD = turn("assistant", "Four"), turn("assistant", "Five")
EARLIER = [turn("user", "Hi"), turn("assistant", "Hello")]
CALL, RESULT = turn("assistant", "add(2, 2)"), turn("tool", "4")


def sides(*before):
    return {"chosen": [*before, GOOD], "rejected": [*before, BAD]}


# Each record, with the turns that come before its two answers.
FORMS = [
    ({"prompt": [RULE]} | sides(ASK), [RULE, ASK]),
    ({"prompt": EARLIER} | sides(ASK), [*EARLIER, ASK]),
    ({"messages": EARLIER} | sides(ASK), [*EARLIER, ASK]),
    ({"prompt": [RULE, ASK]} | sides(ASK), [RULE, ASK]),
    ({"prompt": [ASK]} | sides(RULE, ASK), [RULE, ASK]),
    ({"prompt": [RULE, ASK]} | sides(RULE, ASK), [RULE, ASK]),
    ({"prompt": [ASK, CALL]} | sides(RESULT), [ASK, CALL, RESULT]),
    ({"prompt": "2+2?", "conversations": [*EARLIER, ASK]} | sides(), [*EARLIER, ASK]),
    (
        {"prompt": "2+2?", "messages": [*EARLIER, ASK], "chosen": "Four", "rejected": "Five"},
        [*EARLIER, ASK],
    ),
    # UltraFeedback's format
    ({"prompt": "2+2?", "messages": [ASK, GOOD]} | sides(ASK), [ASK]),
    # ms-swift's formats
    ({"messages": [*EARLIER, ASK, GOOD], "rejected_response": "Five"}, [*EARLIER, ASK]),
    ({"messages": [ASK, CALL, RESULT, GOOD], "rejected_response": [BAD]}, [ASK, CALL, RESULT]),
    ({"messages": [RULE, ASK, GOOD], "rejected_messages": [RULE, ASK, BAD]}, [RULE, ASK]),
    # OpenAI's format
    (
        {
            "input": {"messages": [RULE, ASK], "tools": [], "parallel_tool_calls": True},
            "preferred_output": [GOOD],
            "non_preferred_output": [BAD],
        },
        [RULE, ASK],
    ),
]


@pytest.mark.parametrize(("record", "before"), FORMS)
def test_each_turn_of_the_prompt_precedes_both_answers_once(model, write, record, before):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompt = tokenizer.apply_chat_template(before, add_generation_prompt=True, tokenize=False)
    shown = letters.preview(model, write(record), objective="dpo")
    assert letters.marked(shown) == [f"{prompt}⟦Four<end>⟧", f"{prompt}⟦Five<end>⟧"]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "In French"} | sides(ASK), "--columns prompt="),
        ({"prompt": EARLIER} | sides(RULE, ASK), "lacks turns of the prompt"),
        ({"messages": [ASK], "rejected_response": "Five"}, "must end with the answer"),
        ({"prompt": "2+2?", "chosen": "Four", "rejected": "Four"}, "are the same"),
    ],
)
def test_a_pair_that_cannot_be_trained_is_refused(model, write, record, cause):
    assert cause in product.refusal("data", write(record), model=model, objective="dpo")


def test_pairs_with_equal_answers_are_left_out_and_counted(model, write):
    answers = [("Same", "Same"), ("It is at six", "It is at ten"), ("Yes", "No")]
    data = write(*({"prompt": "Q", "chosen": a, "rejected": b} for a, b in answers))
    flags = {"model": model, "objective": "dpo", "seq_len": 8}
    assert letters.marked(letters.preview(data=data, **flags)) == [
        "<bos>Q⟦Yes<eos>⟧",
        "<bos>Q⟦No<eos>⟧",
    ]
    assert "left out 2 pairs whose two answers" in product.run("data", data, **flags).stderr


# Like Qwen3's, this template writes the last turn differently from the earlier ones.
REWRITING = letters.template(
    "{{ '[]' if loop.last and m.role == 'assistant' }}{{ m.content }}"
).replace("assistant:{% endif", "assistant:[]{% endif")


def score(network, tokenizer, prompt, answer):
    """The sum over the answer's own turns, each after the prompt that inference gives it."""
    total, count = 0, 0
    for at in chat_oracle.trained_places(answer):
        record = {"messages": [*prompt, *answer], "template": REWRITING}
        texts = (
            chat_oracle.rendered(tokenizer, record, len(prompt) + at, True),
            answer[at]["content"] + "<end>",
        )
        before, own = (tokenizer.encode(text, add_special_tokens=False) for text in texts)
        logits = network(input_ids=torch.tensor([before + own])).logits[0, len(before) - 1 : -1]
        total += logits.log_softmax(1)[range(len(own)), own].sum().item()
        count += len(own)
    return total, count


@pytest.mark.parametrize("objective", ["dpo", "simpo"])
def test_an_answer_of_several_turns_scores_their_sum(model, write, tmp_path, out, objective):
    long = [CALL, RESULT, turn("assistant", "Sure?"), turn("user", "Yes"), GOOD]
    pairs = [(long, [BAD]), ([GOOD], [BAD]), ([turn("assistant", "4")], long)]
    data = write(*({"prompt": [ASK], "chosen": a, "rejected": b} for a, b in pairs))
    (tmp_path / "t.jinja").write_text(REWRITING)
    flags = {"model": model, "data": data, "objective": objective, "dtype": "fp32", "nproc": 2}
    flags |= {"chat_template": tmp_path / "t.jinja", "micro_batch": 2, "lr": 1e-3}
    run = product.train(out, max_steps=2, eval_data=data, **flags)
    assert run.column("samples")[-2:] == [3, 3]

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    trained, start = oracle.load(out / "model"), oracle.load(model)

    def reward(answer):
        own, count = score(trained, tokenizer, [ASK], answer)
        if objective == "simpo":
            return 2 * own / count
        return 0.1 * (own - score(start, tokenizer, [ASK], answer)[0])

    for name, answers in zip(("chosen", "rejected"), zip(*pairs, strict=True), strict=True):
        expected = sum(map(reward, answers)) / len(answers)
        assert run.metrics[-1][f"eval_{name}_reward"] == pytest.approx(expected, abs=1e-4)


def test_an_end_token_before_white_space_is_the_only_one(model, write):
    data = write({"prompt": "Q", "completion": "A<eos>\n"}, {"text": "B<eos> \n"}, {"text": "C\n"})
    assert letters.marked(letters.preview(model, data)) == [
        "<bos>Q⟦A<eos>⟧",
        "<bos>⟦B<eos>⟧",
        "<bos>⟦C\n<eos>⟧",
    ]


def test_every_sample_of_a_long_file_has_the_start_token(model, tmp_path):
    """A file of this size is read in several chunks."""
    text = "".join(f"tide {n}\n" for n in range(30_000))
    (tmp_path / "long.txt").write_text(text)
    samples = letters.marked(letters.preview(model, tmp_path / "long.txt", seq_len=1001))
    assert samples[:-1] == [f"<bos>⟦{text[at : at + 1000]}⟧" for at in range(0, 318_000, 1000)]
    assert samples[-1] == f"<bos>⟦{text[318_000:]}<eos>⟧"


def test_tools_that_the_template_drops_are_refused(model, write):
    data = write({"messages": [ASK, GOOD], "tools": [{"name": "add"}]})
    assert 'does not list the tool "add"' in product.refusal("data", data, model=model)
    assert letters.preview(model, data, columns="tools=")["samples"] == 1
    assert '"add"' in letters.marked(letters.preview(model, data, chat_template="chatml"))[0]
