"""Data files as people have them: formats, encodings, the cache, packing and `zerotrain data`."""

import array
import gzip
import json
import shutil

import oracle
import product
import pytest
import tiny
import tokenizer_styles
import tokenizers
from product import MIB

RECORDS = [
    {"text": 'High water, "17:02" ] } \\'},
    {"prompt": "Ebb?", "completion": " Out."},
    {"text": "x" * 32_746 + "🌊" * 20},  # in UTF-16, a pair of surrogates straddles 64 KiB
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
CLEAN = "\n".join(LINES) + "\n"


def preview(model, *files, **flags):
    return product.run_json("data", *files, model=model, **{"samples": 10**6} | flags)


def ids_in(shown):
    return [example["input_ids"] for example in shown["examples"]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.make_model("llama", vocab_size=9000).config.save_pretrained(folder)
    tokenizer_styles.trained("llama3").save(str(folder / "tokenizer.json"))
    return folder


SAVED = {
    "crlf.jsonl": CLEAN.replace("\n", "\r\n").encode(),
    "cr.jsonl": CLEAN.replace("\n", "\r").encode(),
    "bom.jsonl": CLEAN.encode("utf-8-sig"),
    "utf-16.jsonl": CLEAN.encode("utf-16"),
    "utf-16-shifted.jsonl": ("\ufeff " + CLEAN).encode("utf-16-be"),
    "blank lines, é.json": ("\n" + "\n \n".join(LINES)).encode(),
    "keys.jsonl": CLEAN.replace('{"text"', '{"messages": null, "Text"').encode(),
    "indented.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "array.json": json.dumps(RECORDS, indent=2).encode(),
    "[array].JSON.gz": gzip.compress(json.dumps(RECORDS).encode("utf-16")),
    "two-members.jsonl.gz": b"".join(gzip.compress(f"{line}\n".encode()) for line in LINES),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(model, tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    encode = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json")).encode
    expected = [[*encode("".join(record.values())).ids, 2] for record in RECORDS]
    assert ids_in(preview(model, tmp_path / name, seq_len=10**5)) == expected


BROKEN = {
    "cut.jsonl.gz": (gzip.compress(CLEAN.encode())[:-20], "unexpected end"),
    "open.json": (json.dumps(RECORDS, indent=1).encode()[:-1], "line 9"),
    "two.json": (b'[{"text": "a"}]\n[{"text": "b"}]', "line 2"),
    "no-comma.json": (b'[\n{"text": "a"}\n{"text": "b"}]', "line 3"),
    "late.jsonl": (b'{"text": "a"}\n' * 30_000 + b'{"txt": "b"}\n' * 30_000, "line 30001:"),
    "table.parquet": (b"PAR1\0\0", "Parquet"),
    "no-mark.txt": ("ebb".encode("utf-16-le"), "UTF-8"),
    "cut-record.jsonl": (b'{"text": "a"}\n{"text": "b"\n{"text": "c"}\n', "line 2"),
    "records.txt": (CLEAN.encode(), "name it *.jsonl"),
    "array.txt": (json.dumps(RECORDS, indent=2).encode(), "name it *.jsonl"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_what_cannot_be_read_is_named(model, tmp_path, name):
    contents, cause = BROKEN[name]
    (tmp_path / name).write_bytes(contents)
    error = product.refusal("data", tmp_path / name, model=model)
    assert name in error and cause in error


def test_globs_come_in_the_order_of_their_names(model, tmp_path):
    for token in (5, 3, 4):
        product.write_jsonl(tmp_path / f"part-{token}.jsonl", [{"input_ids": [token, token]}])
    shown = preview(model, tmp_path / "part-5.jsonl", tmp_path / "part-*.jsonl")
    assert ids_in(shown) == [[5, 5], [3, 3], [4, 4], [5, 5]]
    assert "no file matches" in product.refusal("data", tmp_path / "*.txt", model=model)


@pytest.mark.parametrize("style", ["llama3", "neox", "phi3", "mistral", "gemma"])
def test_a_long_text_has_the_tokens_of_the_whole(model, tmp_path, style):
    folder = shutil.copytree(model, tmp_path / "model")
    tokenizer = tokenizer_styles.trained(style)
    tokenizer.save(str(folder / "tokenizer.json"))
    text = "".join(tokenizer_styles.texts(1)).replace("\0", "").replace("\r", "")
    (tmp_path / "long.txt").write_bytes(text.replace("\n", "\r\n").encode())
    assert ids_in(preview(folder, tmp_path / "long.txt", seq_len=10**7)) == [
        [*tokenizer.encode(text).ids, 2]
    ]


def test_the_preview_marks_what_is_trained_and_escapes_controls(model, tmp_path):
    records = [{"prompt": "\x1b[2JEbb?", "completion": " Out."}, {"text": "a " * 100}]
    text = product.run(
        "data", product.write_jsonl(tmp_path / "d.jsonl", records), model=model
    ).stdout
    assert "<s>\\x1b[2JEbb?⟦ Out.<unk>⟧" in text
    assert "2 records" in text and "up to 128" in text


def test_packed_records_have_the_losses_that_they_have_alone(harness, out):
    shown = preview(harness.model(), harness.data, packing=True)
    assert sorted(ids_in(shown)) == sorted(sample["input_ids"] for sample in harness.samples)
    assert shown["tokens"] > 0.9 * 64 * shown["samples"]

    # With one pack a step and no update, each step's loss is that of the records in its pack.
    run = product.train(out, lr=0, dtype="fp32", packing=True, no_shuffle=True, **harness.flags())
    assert len(run.metrics) == shown["samples"]
    reference = oracle.load(harness.model())
    records = iter(shown["examples"])
    for line in run.metrics:
        pack = [next(records) for _ in range(line["samples"])]
        assert line["tokens"] == sum(len(record["input_ids"]) for record in pack) <= 64
        if line["target_tokens"]:
            assert line["loss"] == pytest.approx(oracle.mean_loss(reference, pack).item(), rel=1e-5)


def write_ids(path, mebibytes, token=7):
    with path.open("wb") as file:
        for _ in range(mebibytes):
            file.write(array.array("H", [token] * (MIB // 2)).tobytes())
    return path


def test_large_data_is_tokenised_once_and_again_when_it_changes(harness, tmp_path):
    data = write_ids(tmp_path / "ids.bin", 17)
    flags = harness.flags(data=data, data_cache=tmp_path / "cache", max_steps=1, nproc=2)
    first, again = (product.train(tmp_path / name, **flags) for name in ("first", "again"))
    assert "tokenising" in first.log and "tokenising" not in again.log
    assert again.column("loss") == first.column("loss")

    write_ids(data, 17, token=8)
    assert product.train(tmp_path / "changed", **flags).column("loss") != first.column("loss")
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:1000])
    assert "tokenising" in product.train(tmp_path / "damaged", **flags).log


def test_memory_does_not_grow_with_the_data(harness, tmp_path):
    def peak(mebibytes):
        data = write_ids(tmp_path / "ids.bin", mebibytes)
        flags = harness.flags(data=data, data_cache=tmp_path / "cache", max_steps=30, micro_batch=8)
        return product.usage("train", output=tmp_path / f"out-{mebibytes}", **flags).peak_rss

    assert peak(128) < peak(4) + 24 * MIB
    shutil.rmtree(tmp_path / "cache")


def test_a_template_that_prints_the_date_resumes_on_another_day(harness, tmp_path, out):
    template = tmp_path / "dated.jinja"
    template.write_text(
        "{{ strftime_now('%d') }}{% for m in messages %}:{{ m.content }}{% endfor %}"
    )
    data = product.write_jsonl(tmp_path / "d.jsonl", [{"instruction": "Day?", "output": "Today."}])
    flags = harness.flags(
        data=data, chat_template=template, save_steps=1, resume="auto", output=out
    )
    # These zones are 26 hours apart, so their dates always differ.
    product.run("train", max_steps=1, env={"TZ": "<+14>-14"}, **flags)
    product.run("train", max_steps=2, env={"TZ": "<-12>+12"}, **flags)
    assert len(product.read_metrics(out)) == 2


def test_the_key_reference_is_the_parsers_table():
    assert (
        product.run("keys").stdout == (product.ROOT / "docs/reference/config-keys.md").read_text()
    )
