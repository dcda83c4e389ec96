"""`generate --data` and `eval --metric`: what they read, write and refuse."""

import json
import signal
import subprocess

import letters
import oracle
import pandas
import product
import pytest
import torch
import transformers
from jobs import wait_until

OWN = ["completion", "completion_ids", "logprobs", "ended"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return letters.save(tmp_path_factory.mktemp("letters"), weights=True)


def lines_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def answered(model, data, **flags):
    output = data.with_name("answers.jsonl")
    flags = {"max_new_tokens": 6, "dtype": "fp32", "overwrite": True} | flags
    product.run("generate", model=model, data=data, output=output, **flags)
    return lines_of(output)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def test_every_form_of_record(model, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def chat(*messages):
        return tokenizer.apply_chat_template(list(messages), add_generation_prompt=True)[
            "input_ids"
        ]

    history = [user("A"), assistant("B"), user("Größe?")]
    system = {"role": "system", "content": "Be brief"}
    cases = [
        ({"prompt": "Low water"}, tokenizer.encode("Low water")),
        ({"text": "High"}, tokenizer.encode("High")),
        ({"prompt": "1+1=", "chosen": "2", "rejected": "3"}, tokenizer.encode("1+1=")),
        ({"prompt": history}, chat(*history)),
        ({"messages": history}, chat(*history)),
        ({"messages": [*history, assistant("Zwölf")]}, chat(*history)),
        (
            {"conversations": [{"from": "human", "value": "Hi"}], "system": "Be brief"},
            chat(system, user("Hi")),
        ),
        ({"instruction": "Add", "input": "1 2"}, chat(user("Add\n1 2"))),
        ({"prompt_ids": [5, 6, 7]}, [5, 6, 7]),
        ({"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]}, [5, 6]),
    ]
    lines = answered(model, product.write_jsonl(tmp_path / "d.jsonl", [case for case, _ in cases]))
    expected = oracle.load(model)
    for line, (record, ids) in zip(lines, cases, strict=True):
        assert list(line) == [*record, *OWN] and {key: line[key] for key in record} == record
        whole = expected.generate(torch.tensor([ids]), max_new_tokens=6, eos_token_id=[257, 259])
        assert ids + line["completion_ids"] == whole[0].tolist(), record
        assert line["completion"] == tokenizer.decode(
            line["completion_ids"][: -1 if line["ended"] else None]
        )
    (as_chat,) = answered(
        model,
        product.write_jsonl(tmp_path / "d.jsonl", [{"prompt": "Hi"}]),
        chat=True,
        system="Be brief",
    )
    assert as_chat["completion_ids"] == lines[6]["completion_ids"]


@pytest.mark.parametrize("extension", ["jsonl", "json", "csv", "parquet"])
def test_a_records_own_fields_are_all_kept(model, tmp_path, extension):
    table = pandas.DataFrame(
        {
            "id": ["007", "8"],
            "Question": ["a\nb", "ü"],
            "completion": ["", "x"],
            "original_completion": ["y", "z"],
        }
    )
    data = tmp_path / f"d.{extension}"
    if extension in ("csv", "parquet"):
        getattr(table, f"to_{extension}")(data, index=False)
    else:
        table.to_json(
            data, orient="records", lines=extension == "jsonl", indent=2 * (extension == "json")
        )
    lines = answered(model, data, columns="prompt=Question")
    renamed = table.rename(columns={"completion": "original_original_completion"})
    assert [
        {key: line[key] for key in line if key not in OWN} for line in lines
    ] == renamed.to_dict("records")


def test_a_column_without_a_name_is_kept_too(model, tmp_path):
    (tmp_path / "d.csv").write_text(",prompt,\n7,Hi,\n")
    (line,) = answered(model, tmp_path / "d.csv", max_new_tokens=1)
    assert line["Unnamed: 0"] == "7" and "Unnamed: 2" not in line


def test_a_stop_text_ends_an_answer_and_is_left_out(harness, tmp_path):
    data = product.write_jsonl(tmp_path / "d.jsonl", [{"prompt": "Once"}])
    flags = {"temperature": 1, "max_new_tokens": 30}
    (whole,) = answered(harness.model("qwen2"), data, **flags)
    text = whole["completion"]
    stop = next(
        text[i : i + 3] for i in range(5, len(text)) if text[i : i + 3].isascii() and text[i] != "-"
    )
    (line,) = answered(harness.model("qwen2"), data, stop=["never", stop], **flags)
    assert line["ended"] and line["completion"] == text[: text.index(stop)]
    assert line["completion_ids"] == whole["completion_ids"][: len(line["completion_ids"])]
    streamed = product.run(
        "generate", model=harness.model("qwen2"), prompt="Once", stop=stop, dtype="fp32", **flags
    )
    assert streamed.stdout == line["completion"] + "\n"


@pytest.mark.parametrize(
    ("record", "flags", "words"),
    [
        ({"prompt": " "}, {}, 'its "prompt" is blank'),
        ({"question": "Why?"}, {}, "--columns prompt=question"),
        ({"prompt_ids": [999]}, {}, "vocabulary"),
        ({"messages": [assistant("Hi")]}, {}, "no question to answer"),
        ({"prompt": [user("A"), assistant("B")]}, {}, "ends with the assistant's turn"),
        ({"prompt": "Hi", "system": "Be brief"}, {}, "Add --chat"),
        ({"prompt": "A", "messages": [user("B")]}, {}, "--columns prompt=prompt"),
        ({"prompt": "x" * 200}, {"cache_tokens": 140}, "can never fit"),
    ],
)
def test_a_bad_record_is_refused_by_its_line(model, tmp_path, out, record, flags, words):
    data = product.write_jsonl(tmp_path / "d.jsonl", [{"prompt": "Fine"}, record])
    error = product.refusal("generate", model=model, data=data, output=out, **flags)
    assert "d.jsonl, line 2" in error and words in error
    assert list(tmp_path.iterdir()) == [data]


def test_a_prompt_beside_a_chat(model, tmp_path):
    def logprobs(records, **flags):
        data = product.write_jsonl(tmp_path / "d.jsonl", records)
        lines = answered(model, data, max_new_tokens=2, dtype="fp32", **flags)
        return [sum(line["logprobs"]) for line in lines]

    chat = [user("B"), assistant("C")]
    a, b, *mixed = logprobs(
        [{"prompt": [user(text)]} for text in "AB"]
        + [{"prompt": prompt, "messages": chat} for prompt in ([user("A")], "B")]
    )
    assert abs(a - b) > 1e-3 and mixed == pytest.approx([a, b], abs=2e-4)
    ambiguous = [{"prompt": "A", "messages": chat}]
    assert logprobs(ambiguous, columns="prompt=prompt", chat=True) == pytest.approx([a], abs=2e-4)
    assert logprobs(ambiguous, columns="messages=messages") == pytest.approx([b], abs=2e-4)


def test_what_cannot_be_meant_gets_a_word(model, tmp_path, out):
    data = product.write_jsonl(tmp_path / "d.jsonl", [{"prompt": "x" * 5000}])
    flags = {"model": model, "data": data, "output": out, "max_new_tokens": 1}
    template = tmp_path / "template.jinja"
    template.write_text("{{ messages[0].content }}")
    assert "Add --chat" in product.refusal("generate", chat_template=template, **flags)
    told = product.run("generate", stop="\\n", temperature=0, num_generations=2, **flags).stderr
    assert "trained on at most" in told and "a backslash" in told and "are the same" in told


def test_a_prompt_that_no_memory_holds_is_refused_by_its_line(model, tmp_path, out):
    data = product.write_jsonl(
        tmp_path / "d.jsonl", [{"prompt": "Fine"}, {"prompt": "x" * 400_000}]
    )
    done = product.run(
        "generate", model=model, data=data, output=out, gpu_memory="100MiB", status=3
    )
    assert "will not fit" in done.stderr and "d.jsonl, line 2" in done.stderr


def test_nothing_is_replaced_unasked(model, tmp_path):
    data = product.write_jsonl(tmp_path / "d.jsonl", [{"prompt": "Hi"}])
    (tmp_path / "mine").write_text("precious")
    flags = {"model": model, "data": data}
    assert "--overwrite" in product.refusal("generate", output=tmp_path / "mine", **flags)
    assert "--data" in product.refusal("generate", output=data, overwrite=True, **flags)
    assert "not a plain file" in product.refusal("generate", output=tmp_path, **flags)
    assert "needs --output" in product.refusal("generate", **flags)
    assert "JSON Lines" in product.refusal("generate", output=tmp_path / "a.parquet", **flags)
    assert "not both" in product.refusal("generate", prompt="Hi", **flags)
    assert (tmp_path / "mine").read_text() == "precious" and lines_of(data) == [{"prompt": "Hi"}]


def test_an_interrupted_job_goes_on_where_it_stopped(model, tmp_path, out):
    data = product.write_jsonl(tmp_path / "d.jsonl", [{"prompt": f"{n}:"} for n in range(400)])
    flags = {"max_new_tokens": 12, "num_generations": 2, "dtype": "fp32"}
    expected = answered(model, data, **flags)
    flags |= {"model": model, "data": data, "output": out}
    with subprocess.Popen(
        product.command_line("generate", max_sequences=2, **flags), stderr=subprocess.DEVNULL
    ) as job:
        wait_until(lambda: out.exists() and out.read_text().count("\n") > 10)
        job.send_signal(signal.SIGSTOP)
        assert "another job is writing" in product.refusal("generate", **flags)
        job.kill()
    before = out.read_bytes()
    out.write_bytes(before[:-20])  # in the middle of a prompt's second answer
    assert "differs in --seed" in product.refusal("generate", seed=1, **flags)
    result = product.run_json("generate", nproc=2, **flags)
    assert result["answers"] == 800 - (before.count(b"\n") - 1) // 2 * 2
    for ours, theirs in zip(lines_of(out), expected, strict=True):
        assert ours == theirs | {"logprobs": pytest.approx(theirs["logprobs"], rel=1e-4)}
    assert "exists already" in product.refusal("generate", **flags)


def test_memory_is_flat_in_the_number_of_prompts(model, tmp_path):
    def peak(count):
        records = [{"prompt": f"{n:5}", "note": "x" * 4000} for n in range(count)]
        data = product.write_jsonl(tmp_path / f"{count}.jsonl", records)
        flags = {"model": model, "data": data, "output": tmp_path / f"{count}-answers.jsonl"}
        return product.usage("generate", max_new_tokens=2, **flags).peak_rss

    assert peak(10_000) - peak(1000) < 8 * product.MIB  # the records take 36 MB more


@pytest.fixture(scope="module")
def parrot(model, tmp_path_factory):
    """A model that has learnt these answers by heart."""
    folder = tmp_path_factory.mktemp("parrot")
    texts = {"a": "<think>7</think> 1,200", "b": "3-1 is \\boxed{-2}, not 4", "c": " 1/2"}
    records = [{"prompt": f"{prompt}:", "completion": text} for prompt, text in texts.items()]
    data = product.write_jsonl(folder / "d.jsonl", records)
    product.train(
        folder / "out", model=model, data=data, max_steps=80, micro_batch=3, lr=5e-3, dtype="fp32"
    )
    return folder / "out/model"


def test_scores(parrot, tmp_path):
    def score(metric, answers, **flags):
        records = [
            {"prompt": f"{prompt}:", **answer}
            for prompt, answer in zip("abca", answers, strict=True)
        ]
        data = product.write_jsonl(tmp_path / "d.jsonl", records)
        return product.run_json("eval", model=parrot, data=data, metric=metric, **flags)

    answers = [
        {"answer": "So 5.\n#### 1200"},
        {"Answer": -2},
        {"completion": "0.50"},
        {"answer": 7},
    ]
    assert score("number", answers)["accuracy"] == 0.75
    answers = [{"answer": "1,200"}, {"answer": -2}, {"solution": "1/2\n"}, {"answer": "1200"}]
    assert score("exact", answers, nproc=2)["accuracy"] == 0.5

    hot = {"temperature": 1.6, "num_generations": 30, "max_new_tokens": 30}
    result = score("exact", answers, **hot)
    lines = answered(parrot, tmp_path / "d.jsonl", **hot)
    right = [
        line["completion"].rpartition("</think>")[2].strip() == str(line.get("answer", "1/2"))
        for line in lines
    ]
    assert 0 < result["accuracy"] == pytest.approx(sum(right) / 120)
    assert result["pass_at_n"] == sum(any(right[at : at + 30]) for at in range(0, 120, 30)) / 4
    assert result["accuracy"] < result["pass_at_n"]


@pytest.mark.parametrize(
    ("record", "flags", "words"),
    [
        ({"prompt": "a"}, {"metric": "exact"}, "no answer to score against"),
        ({"prompt": "a", "answer": "many"}, {"metric": "number"}, "has no number"),
        ({"text": "a"}, {"temperature": 1}, "Add --metric"),
    ],
)
def test_what_cannot_be_scored_is_refused(model, tmp_path, record, flags, words):
    data = product.write_jsonl(tmp_path / "d.jsonl", [record])
    assert words in product.refusal("eval", model=model, data=data, **flags)
