"""Tables give the samples of the same records in JSON Lines."""

import csv
import io
import json
import random

import letters
import product
import pytest
from letters import marked, preview

datasets = pytest.importorskip("datasets")
pandas = pytest.importorskip("pandas")
pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

datasets.disable_progress_bars()

COMPLETIONS = [
    {"prompt": "The agent?", "completion": "007"},
    {"prompt": 'He said "yes, sir";\nand left', "completion": "1e3"},
    {"prompt": "Größe\t大小", "completion": "NULL"},
    {"prompt": "[1, 2]", "completion": "true"},
]
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
CHATS = [
    {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]},
    {
        "messages": [
            {"role": "system", "content": "Be brief"},
            {"role": "user", "content": "1 + 1?"},
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
        ]
    },
]
IDS = [{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}, {"input_ids": [9, 8], "labels": [9, 8]}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return letters.save(tmp_path_factory.mktemp("letters"))


def as_csv(records, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), **dialect)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def zstd(records, path):
    with pyarrow.CompressedOutputStream(str(path), "zstd") as stream:
        stream.write("".join(json.dumps(record) + "\n" for record in records).encode())


def with_splits(records, path):
    whole = datasets.Dataset.from_list(records)
    datasets.DatasetDict(train=whole, test=whole.select([0])).save_to_disk(
        path, num_shards={"train": 2}
    )


NESTED = {
    "datasets.parquet": lambda records, path: datasets.Dataset.from_list(records).to_parquet(path),
    "saved": lambda records, path: datasets.Dataset.from_list(records).save_to_disk(path),
    "saved-splits": with_splits,
    "pandas.parquet": lambda records, path: pandas.DataFrame(records).to_parquet(path),
    "pandas.feather": lambda records, path: pandas.DataFrame(records).to_feather(path),
    "d.jsonl.zst": zstd,
}
FLAT = {
    "datasets.csv": lambda records, path: datasets.Dataset.from_list(records).to_csv(path),
    "pandas.csv": lambda records, path: pandas.DataFrame(records).to_csv(path),
    "pandas.csv.gz": lambda records, path: pandas.DataFrame(records).to_csv(path, index=False),
    "pandas.tsv": lambda records, path: pandas.DataFrame(records).to_csv(path, sep="\t"),
    "python.csv": lambda records, path: path.write_bytes(as_csv(records).encode()),
}


def samples(model, data, **flags):
    return preview(model, data, chat_template="chatml", **flags)["examples"]


@pytest.mark.parametrize("name", NESTED | FLAT)
def test_each_format(model, tmp_path, name):
    for number, records in enumerate(
        [COMPLETIONS, CHATS, IDS] if name in NESTED else [COMPLETIONS]
    ):
        path = tmp_path / f"{number}-{name}"
        (NESTED | FLAT)[name](records, path)
        assert samples(model, path) == samples(
            model, product.write_jsonl(tmp_path / "d.jsonl", records)
        )


CLEAN = as_csv(COMPLETIONS)
SHEETS = {
    "semicolons": as_csv(COMPLETIONS, delimiter=";").encode(),
    "named separator": ("sep=;\r\n" + as_csv(COMPLETIONS, delimiter=";")).encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16 with tabs": as_csv(COMPLETIONS, delimiter="\t").encode("utf-16"),
    "all quoted": as_csv(COMPLETIONS, quoting=csv.QUOTE_ALL).encode(),
    "empty rows": (",\r\n" + CLEAN.replace("007\r\n", "007\r\n\r\n,\r\n") + ",\r\n").encode(),
    "empty columns": CLEAN.replace("\r\n", ",,\r\n").encode(),
    "capitals": CLEAN.replace("prompt,completion", "Prompt, Completion ").encode(),
    "spaces": CLEAN.replace(",completion", ", completion").replace(",007", ", 007").encode(),
    "no last line end": CLEAN.rstrip().encode(),
}


@pytest.mark.parametrize("name", SHEETS)
def test_as_spreadsheets_save_it(model, tmp_path, name):
    (tmp_path / "d.csv").write_bytes(SHEETS[name])
    expected = [f"<bos>{r['prompt']}⟦{r['completion']}<eos>⟧" for r in COMPLETIONS]
    assert marked(preview(model, tmp_path / "d.csv")) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("My data,\r\n" + CLEAN, "If that is a title"),
        ("My data\r\n" + CLEAN, "If that is a title"),
        ('"prompt,completion\na,b\n', "line 1: a cell starts with a double quote"),
        ("prompt,completion\na,b\nc,d,e\n", "line 3: this row has 3 cells"),
        (
            'prompt\tcompletion\na\tb\n"Yes," he said\tc\n',
            "line 3: a cell starts with a double quote",
        ),
        ('prompt,completion\na,"b\nc,d\n', "line 2: a cell starts with a double quote"),
        ("prompt,completion\na,b\nc,\n", 'line 3: its "completion" is blank'),
        ("prompt,completion,weight\na,b,1\nc,d,0.0\n", "marks a bad answer"),
        (as_csv(CHATS), "as Python prints it"),
        ("prompt,completion\n", "a header and no rows"),
        ("prompt,Prompt\na,b\n", "two columns"),
        ("question,answer\na,b\n", '["answer","question"]; say which is which, as in --columns'),
    ],
)
def test_a_bad_sheet_is_explained(model, tmp_path, text, cause):
    (tmp_path / "d.csv").write_text(text)
    assert cause in product.refusal("data", tmp_path / "d.csv", model=model)


def test_cells_may_hold_messages(model, tmp_path):
    question, answer = CHATS[0]["messages"]
    for record in ({"prompt": [question], "completion": [answer]}, CHATS[1]):
        (tmp_path / "d.csv").write_text(as_csv([{k: json.dumps(v) for k, v in record.items()}]))
        assert samples(model, tmp_path / "d.csv") == samples(
            model, product.write_jsonl(tmp_path / "d.jsonl", [record])
        )


def test_a_sheet_of_many_blocks(model, tmp_path):
    draw = random.Random(0)
    records = [
        {"text": "".join(draw.choices('ab,"\n é', k=draw.randrange(1, 600))) + "."}
        for _ in range(3000)
    ]
    (tmp_path / "d.csv").write_bytes(as_csv(records).encode())
    ids = [e["input_ids"] for e in samples(model, tmp_path / "d.csv")]
    assert ids == [
        e["input_ids"] for e in samples(model, product.write_jsonl(tmp_path / "d.jsonl", records))
    ]


@pytest.mark.parametrize("name", ["d.parquet", "d.arrow", "d.jsonl.zst"])
def test_a_file_that_was_cut_short(model, tmp_path, name):
    NESTED.get(name, NESTED["pandas.parquet" if name == "d.parquet" else "pandas.feather"])(
        COMPLETIONS, tmp_path / name
    )
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:100])
    assert f"cannot read {tmp_path / name}" in product.refusal("data", tmp_path / name, model=model)


def test_columns(model, tmp_path):
    data = product.write_jsonl(tmp_path / "d.jsonl", [{"Q": "a", "A": "b", "text": "other"}])
    assert marked(preview(model, data, columns="prompt=Q,completion=A")) == ["<bos>a⟦b<eos>⟧"]
    as_chat = preview(model, data, columns=["instruction=q", "output=a"])
    assert marked(as_chat) == ["<go>user:a<end><go>assistant:⟦b<end>⟧"]
    assert "no record has a column" in product.refusal(
        "data", data, model=model, columns="system=S"
    )
    misspelt = product.refusal("data", data, model=model, columns="prompt=Q,completion=B")
    assert '"B", which is not among its columns, ["A","Q","text"]' in misspelt
    assert "FIELD=YOUR_COLUMN" in product.refusal("data", data, model=model, columns="Q=prompt")


def test_folders_and_globs(model, tmp_path):
    for name in ("all/b/größe.jsonl", "all/a.jsonl", "all/b/c/d.jsonl", "all/.hidden/e.jsonl"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        product.write_jsonl(tmp_path / name, [{"text": name}])
    (tmp_path / "all/README.md").write_text("About")
    expected = [f"<bos>⟦all/{name}.jsonl<eos>⟧" for name in ("a", "b/c/d", "b/größe")]
    for name in ("all", "all/**/*.jsonl"):
        assert marked(preview(model, tmp_path / name)) == expected


def test_memory_does_not_grow_with_a_parquet_file(model, tmp_path):
    def peak(rows):
        draw = random.Random(rows)
        texts = [draw.randbytes(200).hex() for _ in range(rows)]
        table = pyarrow.table({"text": texts})
        parquet.write_table(table, tmp_path / "d.parquet", row_group_size=rows)
        return product.usage(
            "data", tmp_path / "d.parquet", model=model, data_cache=tmp_path
        ).peak_rss

    assert peak(150_000) < peak(15_000) + 10 * product.MIB  # the file grows by 52 MiB
