"""What a run reads and what it leaves: data formats, configs, metrics."""

import json
import math
import os
import pty
import subprocess

import oracle
import product
import pytest
import tokenizers

TEXTS = ["The tide turned at noon.", "Gulls\nwheeled over it.", "Then: fog."]
END_OF_TEXT = 2


def encode(harness, text):
    tokenizer = tokenizers.Tokenizer.from_file(str(harness.model() / "tokenizer.json"))
    return [*tokenizer.encode(text).ids, END_OF_TEXT]


def assert_trains_on(harness, out, data, samples, **flags):
    flags |= {"data": data, "micro_batch": 100, "dtype": "fp32"}
    run = product.train(out, **harness.flags(**flags))
    records = [{"input_ids": ids} for ids in samples]
    expected = oracle.mean_loss(oracle.load(harness.model()), records).item()
    assert run.column("tokens") == [sum(map(len, samples))]
    assert run.column("loss") == [pytest.approx(expected, rel=1e-5)]
    return run


@pytest.mark.parametrize(
    ("layout", "encoding"), [("lines", "utf-8"), ("lines", "utf-16"), ("array", "utf-8-sig")]
)
def test_text_records(harness, tmp_path, out, layout, encoding):
    records = [{"text": text, "input_ids": None} for text in TEXTS]
    lines = "\r\n\r\n".join(map(json.dumps, records))
    data = tmp_path / "dätä set.json"
    data.write_bytes((lines if layout == "lines" else json.dumps(records)).encode(encoding))
    assert_trains_on(harness, out, data, [encode(harness, text) for text in TEXTS])


def test_plain_text_is_cut_into_windows(harness, tmp_path, out):
    (tmp_path / "book.txt").write_bytes("\n".join(TEXTS).replace("\n", "\r\n").encode())
    ids = encode(harness, "\n".join(TEXTS))
    windows = [ids[at : at + 16] for at in range(0, len(ids), 16)]
    assert_trains_on(harness, out, tmp_path / "book.txt", windows, seq_len=16)


def test_padding_is_dropped_and_truncation_is_reported(harness, tmp_path, out):
    padded = {"input_ids": [0, 0, 5, 6, 7], "attention_mask": [0, 0, 1, 1, 1]}
    files = [
        product.write_jsonl(tmp_path / "a.jsonl", [padded]),
        product.write_jsonl(tmp_path / "b.jsonl", [{"input_ids": list(range(10, 20))}]),
    ]
    run = assert_trains_on(harness, out, files, [[5, 6, 7], [10, 11, 12, 13]], seq_len=4)
    assert "truncated 1 of 2 samples to 4 tokens, which drops 6 tokens" in run.log


def test_each_epoch_takes_every_sample_once_in_a_new_order(harness, tmp_path, out):
    records = [{"input_ids": [1] * length} for length in range(2, 14)]
    data = product.write_jsonl(tmp_path / "data.jsonl", records)
    lengths = product.train(out, **harness.flags(data=data, epochs=2)).column("tokens")
    assert sorted(lengths[:12]) == sorted(lengths[12:]) == list(range(2, 14))
    assert sorted(lengths[:12]) != lengths[:12] != lengths[12:]


def test_metrics_and_held_out_loss(harness, out):
    flags = {"eval_data": harness.data, "eval_steps": 2, "nproc": 2}
    run = harness.train(out, recipe=oracle.Recipe(steps=3), **flags)
    assert run.column("step") == [1, 2, 3]
    assert run.column("samples") == [36, 36, 2]
    assert ["eval_loss" in line for line in run.metrics] == [False, True, True]
    for line in run.metrics:
        assert line["tokens_per_s"] == pytest.approx(line["tokens"] / line["step_time_s"])
        assert line["peak_memory_bytes"] > 0
        assert line["skipped"] is False
    expected = oracle.mean_loss(oracle.load(out / "model"), harness.samples).item()
    assert run.metrics[-1]["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert "\r" not in run.log


def test_a_step_with_no_target_is_skipped(harness, out):
    run = harness.train(out, recipe=oracle.Recipe(steps=4, batch=18), nproc=2)
    assert run.column("skipped") == [False, False, True, False]
    assert all(map(math.isfinite, run.column("loss")))


def test_a_terminal_gets_one_line_that_is_redrawn(harness, out):
    ours, theirs = pty.openpty()
    line = product.command_line("train", **harness.flags(output=out, max_steps=3))
    subprocess.run(line, stderr=theirs, stdout=subprocess.DEVNULL, check=True)
    shown = os.read(ours, 65536).decode()
    assert "\rstep 1/3" in shown
    last = shown.split("\rstep 3/3")[1]
    assert all(word in last for word in ("loss", "tokens/s", "MiB", "left"))


def values_in(value):
    if not isinstance(value, dict):
        return [value]
    return [leaf for inner in value.values() for leaf in values_in(inner)]


@pytest.mark.parametrize(
    "config", sorted((product.ROOT / "configs").glob("*.json")), ids=lambda p: p.stem
)
def test_a_ready_config_trains_and_its_resolved_form_repeats_the_run(harness, tmp_path, config):
    flags = harness.flags(max_steps=4, nproc=2, lr=1e-3, warmup_steps=2, micro_batch=3)
    first = product.train(tmp_path / "first", config, **flags)
    assert "warning" not in first.log
    resolved = json.loads((first.output / "config.json").read_text())
    assert "auto" not in values_in(resolved)

    second = product.train(tmp_path / "second", first.output / "config.json")
    assert "warning" not in second.log
    assert second.column("loss") == first.column("loss")
    assert max(first.column("lr")) == pytest.approx(1e-3)
