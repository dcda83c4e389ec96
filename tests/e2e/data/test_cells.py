"""A table's cells mean the same in every format, and its bad rows are listed together."""

import json
import math

import letters
import product
import pytest
from letters import marked, preview

datasets = pytest.importorskip("datasets")
pandas = pytest.importorskip("pandas")
polars = pytest.importorskip("polars")
pyarrow = pytest.importorskip("pyarrow")

datasets.disable_progress_bars()

FORMATS = {
    "d.jsonl": lambda records, path: product.write_jsonl(path, records),
    "d.csv": lambda records, path: pandas.DataFrame(records).to_csv(path, index=False),
    "d.parquet": lambda records, path: pandas.DataFrame(records).to_parquet(path),
}
QUESTION = {"role": "user", "content": "When?"}
ANSWER = {"role": "assistant", "content": "At six."}
CHAT = "<go>user:When?<end><go>assistant:⟦{}<end>⟧"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return letters.save(tmp_path_factory.mktemp("letters"), weights=True)


@pytest.fixture(params=FORMATS)
def save(request, tmp_path):
    def write(records):
        FORMATS[request.param](records, tmp_path / request.param)
        return tmp_path / request.param

    return write


def as_text(**cells):
    return {name: json.dumps(value) for name, value in cells.items()}


def test_blank_texts_give_no_samples(model, save):
    data = save([{"text": text} for text in ("a", "", " \n", None, "b")])
    assert preview(model, data)["samples"] == 2


@pytest.mark.parametrize(
    ("record", "flags", "cause"),
    [
        ({"messages": [QUESTION, ANSWER | {"content": " "}]}, {}, "answer is blank"),
        ({"messages": [QUESTION | {"content": ""}, ANSWER]}, {}, "question is blank"),
        (
            {"prompt": [QUESTION], "chosen": [ANSWER], "rejected": [ANSWER | {"content": ""}]},
            {"objective": "dpo"},
            "answer is blank",
        ),
        ({"chosen": " The tide.", "rejected": " The moon."}, {"objective": "dpo"}, '"prompt"'),
    ],
)
def test_a_chat_or_a_pair_that_lacks_a_side(model, tmp_path, record, flags, cause):
    data = product.write_jsonl(tmp_path / "d.jsonl", [record])
    assert cause in product.refusal("data", data, model=model, **flags)


def test_turns_as_json_text(model, save):
    chats = [as_text(prompt=[QUESTION], completion=[ANSWER]), as_text(messages=[QUESTION, ANSWER])]
    assert marked(preview(model, save(chats))) == [CHAT.format("At six.")] * 2
    pair = as_text(prompt=[QUESTION], chosen=[ANSWER], rejected=ANSWER | {"content": "Soon."})
    assert marked(preview(model, save([pair]), objective="dpo")) == [
        CHAT.format("At six."),
        CHAT.format("Soon."),
    ]


def test_an_answer_in_json_stays_text(model, save):
    answers = [
        json.dumps([{"from": "Cork", "to": "Brest"}]),
        json.dumps([{"role": "admin", "content": "all"}]),
        json.dumps([QUESTION, ANSWER]),
        str([{"value": 1}]),
    ]
    data = save(
        [{"prompt": "Write it.", "completion": text, "score": math.nan} for text in answers]
    )
    assert marked(preview(model, data)) == [f"<bos>Write it.⟦{text}<eos>⟧" for text in answers]


def test_blank_cells_are_listed_at_once_and_can_be_skipped(model, save):
    cells = [("Q", "A"), ("", "A"), ("Q", " "), (None, "A"), ("Q", None), ("R", "B")]
    data = save([{"prompt": prompt, "completion": answer} for prompt, answer in cells])
    first = 3 if data.suffix == ".csv" else 2
    error = product.run("data", data, model=model, status=2).stderr
    for line, column in [(first, "prompt"), (first + 1, "completion")]:
        assert f'line {line}: its "{column}" is blank' in error
        assert f"(also line {line + 2})" in error
    done = product.run("data", data, model=model, json=True, skip_bad_records=True)
    shown = json.loads(done.stdout)
    assert marked(shown) == ["<bos>Q⟦A<eos>⟧", "<bos>R⟦B<eos>⟧"]
    assert shown["skipped_records"] == 4 and "left out 4 bad records" in done.stderr


def test_a_blank_side_of_a_pair(model, save):
    data = save(
        [{"q": "Q", "chosen": "A", "rejected": ""}, {"q": "", "chosen": "A", "rejected": "B"}]
    )
    flags = {"model": model, "objective": "dpo", "columns": "prompt=q"}
    error = product.run("data", data, status=2, **flags).stderr
    assert '"rejected" is blank' in error and '"q" is blank' in error and "--columns" not in error


def test_broken_rows_are_skipped_but_not_a_missing_template(model, tmp_path):
    (tmp_path / "d.csv").write_bytes(b'text,id\na,1\n"b\nb",2,3\nc\xe9,4\nd,5\n')
    (tmp_path / "d.jsonl").write_text('{"text": "a"}\n{"text": "b"\n{"txt": "c"}\n{"text": "d"}\n')
    for name, lines in [("d.csv", (3, 5)), ("d.jsonl", (2, 3))]:
        done = product.run("data", tmp_path / name, model=model, json=True, skip_bad_records=True)
        assert marked(json.loads(done.stdout)) == ["<bos>⟦a<eos>⟧", "<bos>⟦d<eos>⟧"]
        assert all(f"{name}, line {line}" in done.stderr for line in lines)
    data = product.write_jsonl(tmp_path / "d.jsonl", [{"text": "a"}, {"messages": [QUESTION]}])
    (tmp_path / "broken.jinja").write_text("{% if")
    flags = {"chat_template": tmp_path / "broken.jinja", "skip_bad_records": True}
    assert "--chat-template" in product.refusal("data", data, model=model, **flags)


def calling(**arguments):
    call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
    return {"messages": [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]}


def test_tool_arguments_are_the_same_in_every_format(model, tmp_path):
    records = [calling(port="Brest"), calling(height=1.0)]
    table = datasets.Dataset(pyarrow.Table.from_pylist(records))
    table.to_json(tmp_path / "padded.jsonl")
    table.to_parquet(tmp_path / "d.parquet")
    polars.from_arrow(table.data.table).write_ipc(tmp_path / "d.feather")
    assert '"port":null' in (tmp_path / "padded.jsonl").read_text()
    for name in ("padded.jsonl", "d.parquet", "d.feather"):
        first, second = marked(preview(model, tmp_path / name, chat_template="chatml"))
        assert '{"port": "Brest"}' in first and '{"height": 1.0}' in second


def test_a_null_argument_that_is_meant_stays(model, tmp_path):
    data = product.write_jsonl(tmp_path / "d.jsonl", [calling(port=None)])
    done = product.run("data", data, model=model, chat_template="chatml")
    assert '{"port": null}' in done.stdout and "null argument" in done.stderr


@pytest.mark.parametrize("separator", ";\t")
def test_a_header_with_commas(model, tmp_path, separator):
    rows = [["text", "Price, net, in euros"], ["Ebb, then flood", "1,5"]]
    (tmp_path / "d.csv").write_text("".join(separator.join(row) + "\n" for row in rows))
    assert marked(preview(model, tmp_path / "d.csv")) == ["<bos>⟦Ebb, then flood<eos>⟧"]


def test_a_very_wide_sheet(model, tmp_path):
    names = [f"column{number}" for number in range(40_000)]
    (tmp_path / "d.csv").write_text(",".join([*names, "text"]) + "\n" + "," * len(names) + "Ebb.")
    assert marked(preview(model, tmp_path / "d.csv")) == ["<bos>⟦Ebb.<eos>⟧"]


def test_a_column_that_is_not_used_is_not_decoded(model, tmp_path):
    not_text = pyarrow.array([b"\xff"]).view(pyarrow.string())
    table = pyarrow.table({"raw": not_text, "text": ["Ebb."]})
    pytest.importorskip("pyarrow.parquet").write_table(table, tmp_path / "d.parquet")
    with pyarrow.ipc.new_file(tmp_path / "d.arrow", table.schema) as writer:
        writer.write_table(table)
    for name in ("d.parquet", "d.arrow"):
        assert marked(preview(model, tmp_path / name)) == ["<bos>⟦Ebb.<eos>⟧"]
        error = product.refusal("data", tmp_path / name, model=model, objective="dpo")
        assert '["raw","text"]' in error


def test_zstd_in_several_frames(model, tmp_path):
    lines = [json.dumps({"text": letter * 1000}) + "\n" for letter in "ab"]
    frames = [pyarrow.compress((line * 300).encode(), "zstd", asbytes=True) for line in lines]
    (tmp_path / "d.jsonl.zst").write_bytes(b"".join(frames))
    assert product.run_json("data", tmp_path / "d.jsonl.zst", model=model)["records"] == 600


def test_held_out_data_may_have_the_standard_names(model, tmp_path, out):
    own = product.write_jsonl(tmp_path / "own.jsonl", [{"q": "When?", "a": "Six."}])
    standard = [{"prompt": "When?", "completion": "Six."}]
    flags = {"data": own, "eval_data": product.write_jsonl(tmp_path / "standard.jsonl", standard)}
    (step,) = product.train(out, model=model, columns="prompt=q,completion=a", **flags).metrics
    assert step["initial_eval_loss"] == pytest.approx(step["loss"], rel=1e-2)


@pytest.mark.parametrize("form", ["strings", "whole chats", "one text"])
def test_a_prompts_pairs_fall_on_one_side_of_the_split(model, tmp_path, out, form):
    def pair(prompt, chosen, rejected):
        if form == "strings":
            return {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        if form == "one text":
            return {"chosen": f"{prompt} {chosen}", "rejected": f"{prompt} {rejected}"}
        question = QUESTION | {"content": prompt}
        sides = {"chosen": chosen, "rejected": rejected}
        return {side: [question, ANSWER | {"content": text}] for side, text in sides.items()}

    # Each prompt has 64 pairs, so the count shows whether any were parted.
    answers = [(f"A{n}", f"{'AB'[n % 2]}-{n}") for n in range(64)]
    pairs = [pair(f"Tide {port}?", *sides) for port in range(8) for sides in answers]
    flags = {"data": product.write_jsonl(tmp_path / "d.jsonl", pairs), "objective": "simpo"}
    log = product.train(out, model=model, eval_split=0.5, max_steps=1, micro_batch=64, **flags).log
    assert any(f"holding out {64 * prompts} records" in log for prompts in range(1, 8))
