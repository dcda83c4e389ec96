"""Nothing in a record is cut, ignored or guessed unless the user asks."""

import json
import random
import re
import shutil
import struct

import letters
import numpy as np
import oracle
import product
import pytest
import tiny
import transformers
from letters import marked, preview

CONTEXT = 4096


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return letters.save(tmp_path_factory.mktemp("letters"), positions=CONTEXT)


@pytest.fixture
def write(tmp_path):
    return lambda *records: product.write_jsonl(tmp_path / "d.jsonl", records)


def ids_in(shown):
    return [example["input_ids"] for example in shown["examples"]]


def completion(tokens):
    """A record of that many tokens, counting <bos> and <eos>."""
    return {"prompt": "Q", "completion": "a" * (tokens - 3)}


@pytest.mark.parametrize(("flags", "length"), [({}, 2048), ({"seq_len": 700}, 700)])
def test_a_long_text_is_split(model, write, flags, length):
    text = "".join(random.Random(0).choices("abc ", k=9000))
    ids = transformers.AutoTokenizer.from_pretrained(model).encode(text + "<eos>")
    shown = preview(model, write({"text": text}, {"text": text}), **flags)
    starts = range(1, len(ids), length - 1)
    assert ids_in(shown) == [[ids[0], *ids[at : at + length - 1]] for at in starts] * 2
    assert (shown["records"], shown["left_out"]["tokens"]) == (2, 0)


@pytest.mark.parametrize("packing", [False, True])
def test_answers_stay_whole(model, write, packing):
    chat = {"instruction": "Q", "output": "a" * 3000}
    data = write(completion(CONTEXT), chat, {"input_ids": [5] * 2500}, *[completion(1000)] * 3)
    shown = preview(model, data, packing=packing)
    assert [len(ids) for ids in ids_in(shown)] == [CONTEXT, 3020, 2500, 1000, 1000, 1000]
    assert shown["samples"] == (5 if packing else 6)


def test_what_is_past_the_context_is_refused_unless_a_flag_decides(model, write):
    data = write(completion(10), completion(5000), completion(20), completion(CONTEXT + 1))
    error = product.refusal("data", data, model=model)
    for words in ("line 2 (5000)", "line 4 (4097)", f"--seq-len {CONTEXT}", "--too-long drop"):
        assert words in error
    for flags, lengths in [
        ({"too_long": "cut"}, [10, CONTEXT, 20, CONTEXT]),
        ({"too_long": "drop"}, [10, 20]),
        ({"seq_len": 15}, [10, 15, 15, 15]),
        ({"seq_len": 15, "too_long": "drop"}, [10]),
        ({"seq_len": 5000}, [10, 5000, 20, CONTEXT + 1]),
    ]:
        shown = preview(model, data, **flags)
        assert [len(ids) for ids in ids_in(shown)] == lengths
        assert shown["left_out"]["tokens"] == 5030 + CONTEXT + 1 - sum(lengths)
    assert "nothing to train on" in product.refusal(
        "data", data, model=model, seq_len=5, too_long="drop"
    )


def test_what_is_too_long_for_the_memory_is_refused_with_the_length_that_fits(
    model, write, tmp_path, out
):
    flags = {"model": model, "from_scratch": True, "dtype": "fp32", "no_shuffle": True}
    plan = product.run_json("plan", seq_len=1000, **flags | product.DEVICE_FLAGS)
    flags |= {"gpu_memory": plan["device_bytes"]}
    flags |= {"data": write(completion(10), completion(4000), completion(20))}
    error = product.refusal("train", status=3, output=out, **flags)
    assert "line 2 (4000)" in error
    length = int(re.search(r"--seq-len (\d+)", error)[1])
    assert 1000 <= length < 4000
    product.refusal("train", status=3, output=out, seq_len=length + 1, **flags)
    assert product.train(out, seq_len=length, **flags).column("tokens") == [10, length, 20]
    assert f"truncated 1 of 3 samples to {length} tokens" in (out / "report.html").read_text()
    assert product.train(tmp_path / "drop", too_long="drop", **flags).column("tokens") == [10, 20]

    # The length is the run's from then on, whatever memory it has when it is resumed.
    flags |= {"too_long": "cut", "save_steps": 1, "resume": "auto"}
    product.train(tmp_path / "cut", max_steps=1, **flags)
    resumed = product.train(tmp_path / "cut", **flags | {"gpu_memory": None, "epochs": 1})
    assert resumed.column("tokens") == [10, length, 20]


def test_masks_beside_ids_choose_the_targets(model, write):
    ids = [5, 6, 7, 8, 9]
    records = [
        {"completion_mask": [0, 0, 0, 1, 1]},
        {"assistant_masks": [False, False, False, True, True]},
        {
            "labels": [5, 6, -100, 8, 9],
            "completion_mask": [0, 1, 1, 1, 1],
            "loss_mask": [1, 0, 1, 1, 1],
        },
    ]
    shown = preview(model, write(*({"input_ids": ids} | record for record in records)))
    assert [example["labels"] for example in shown["examples"]] == [[-100] * 3 + [8, 9]] * 3


@pytest.mark.parametrize(
    "packed",
    [
        {"position_ids": [0, 1, 2, 0, 1, 2, 3]},
        {"seq_lengths": [3, 4]},
        {"attention_mask": [1, 1, 1, 2, 2, 2, 2]},
    ],
    ids=lambda packed: next(iter(packed)),
)
def test_sequences_packed_in_a_record_have_the_loss_that_they_have_alone(harness, write, packed):
    alone = [{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9, 10, 11]}]
    data = write({"input_ids": list(range(5, 12))} | packed)
    loss = product.run_json("eval", **harness.flags(data=data, dtype="fp32"))["loss"]
    expected = oracle.mean_loss(oracle.load(harness.model()), alone).item()
    assert loss == pytest.approx(expected, rel=1e-5)


CHAT = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "Noon."}]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "When?", "chosen": "Noon.", "rejected": "Never."}, "preference"),
        ({"messages": CHAT, "rejected_response": "Never."}, "preference"),
        ({"messages": CHAT, "label": False}, "bad answer"),
        ({"prompt": "When?", "completion": "Never.", "label": 0}, "bad answer"),
        ({"instruction": "When?", "output": "Never.", "kto_tag": "False"}, "bad answer"),
        ({"messages": CHAT, "weight": 0}, "bad answer"),
        ({"input_ids": [5, 6], "label": False}, "bad answer"),
        ({"system": "Terse.", "prompt": "When?", "completion": "Noon."}, '"system" has no place'),
        ({"input_ids": [5, 6], "position_ids": [3, 4]}, "count up from 0"),
        ({"input_ids": [5, 6], "completion_mask": [1]}, "equally long"),
        ({"input_ids": [5, 6], "assistant_masks": [0, 2]}, "only 0 and 1"),
    ],
)
def test_what_would_teach_the_wrong_thing_is_refused(model, write, record, cause):
    good = [{"messages": CHAT, "label": True}, {"text": "Ebb.", "label": False}]
    error = product.refusal("data", write(*good, record), model=model)
    assert "line 3" in error and cause in error


def test_a_start_token_is_not_doubled(model, write, tmp_path):
    data = write({"text": "<bos>Ebb."}, {"prompt": "<bos>When?", "completion": " Noon.<eos>"})
    assert marked(preview(model, data)) == ["<bos>⟦Ebb.<eos>⟧", "<bos>When?⟦ Noon.<eos>⟧"]
    (tmp_path / "a.txt").write_text("<bos>Ebb.")
    assert marked(preview(model, tmp_path / "a.txt")) == ["<bos>⟦Ebb.<eos>⟧"]


def test_tokens_that_only_the_settings_list(model, write, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    off = dict.fromkeys(["lstrip", "rstrip", "normalized", "single_word"], False)
    settings["added_tokens_decoder"] = {
        "260": off | {"content": "<tide>", "special": True},
        "261": off | {"content": "ebb", "special": False, "rstrip": True},
    }
    product.write_json(folder / "tokenizer_config.json", settings)
    text = "a<tide>b ebb  c<go><eos>"
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    assert {260, 261} < set(expected)
    assert ids_in(preview(folder, write({"text": text}))) == [expected]


def model_with(folder, vocabulary):
    config = tiny.make_model("llama").config
    config.vocab_size = vocabulary
    config.save_pretrained(folder)
    return folder


def llmc(ids, dtype):
    magic = 20240520 if dtype == "<u2" else 20240801
    return struct.pack("<3i", magic, 1, len(ids)).ljust(1024, b"\0") + ids.astype(dtype).tobytes()


IDS = np.random.default_rng(0).integers(0, 9000, 70_002)


@pytest.mark.parametrize(
    ("vocabulary", "contents", "flag"),
    [
        (9000, IDS.astype("<u2").tobytes(), None),
        (70_000, IDS.astype("<u4").tobytes(), None),
        (70_000, IDS.astype("<u2").tobytes(), "uint16"),
        (9000, IDS.astype("<i8").tobytes(), "int64"),
        (70_000, llmc(IDS, "<u2"), None),
        (9000, llmc(IDS, "<u4"), None),
    ],
    ids=["16", "32", "16 by flag", "64 by flag", "16 by header", "32 by header"],
)
def test_token_ids_in_a_bin_file(tmp_path, vocabulary, contents, flag):
    (tmp_path / "ids.bin").write_bytes(contents)
    model = model_with(tmp_path / "model", vocabulary)
    shown = preview(model, tmp_path / "ids.bin", seq_len=300, token_dtype=flag)
    assert ids_in(shown) == [IDS[at : at + 300].tolist() for at in range(0, len(IDS), 300)]


@pytest.mark.parametrize(("dtype", "rows"), [("<u2", 1), (">i4", 1), ("<i8", 3)])
def test_token_ids_in_a_npy_file(tmp_path, dtype, rows):
    texts = IDS.reshape(rows, -1)
    np.save(tmp_path / "ids.npy", texts.squeeze().astype(dtype))
    shown = preview(model_with(tmp_path / "model", 9000), tmp_path / "ids.npy", seq_len=300)
    starts = range(0, texts.shape[1], 300)
    assert ids_in(shown) == [text[at : at + 300].tolist() for text in texts for at in starts]


def saved(array):
    def save(path):
        np.save(path, array)

    return save


def cut_npy(path):
    np.save(path, IDS)
    path.write_bytes(path.read_bytes()[:-8])


BAD_IDS = {
    "wider.bin": (IDS.astype("<u4").tobytes(), "--token-dtype uint32"),
    "one-large.bin": (np.append(70_000, IDS).astype("<u4").tobytes(), "--token-dtype uint32"),
    "late.bin": (np.append(IDS, 9000).astype("<u2").tobytes(), "token 70003 has the id 9000"),
    "odd.bin": (b"\1\1\1", "ends inside"),
    "cut-llmc.bin": (llmc(IDS, "<u2")[:-2000], "counts 70002"),
    "cut-header.bin": (llmc(IDS, "<u2")[:500], "header"),
    "text.bin": (b"A B C D E F G H \n" * 2, "holds text"),
    "raw.npy": (IDS.tobytes(), "no NumPy header"),
    "floats.npy": (saved(IDS.astype("f4")), "integers"),
    "negative.npy": (saved(np.array([5, -100])), "-100"),
    "fortran.npy": (saved(IDS.reshape(3, -1).T), "Fortran"),
    "cut.npy": (cut_npy, "counts 70002"),
}


@pytest.mark.parametrize("name", BAD_IDS)
def test_token_ids_that_do_not_agree_are_refused(tmp_path, name):
    contents, cause = BAD_IDS[name]
    contents(tmp_path / name) if callable(contents) else (tmp_path / name).write_bytes(contents)
    error = product.refusal("data", tmp_path / name, model=model_with(tmp_path / "model", 9000))
    assert name in error and cause in error


def test_a_version_1_run_whose_samples_have_changed(tmp_path):
    """The run's checkpoint had taken 4 of 7 samples, and now there are 14."""
    fixtures = product.ROOT / "tests" / "fixtures"
    model = fixtures / "checkpoint-v1-inputs"
    records = [{"input_ids": [1] * length} for length in range(2, 16)]
    flags = {"model": model, "data": product.write_jsonl(tmp_path / "d.jsonl", records)}
    flags |= {"resume": fixtures / "checkpoint-v1", "no_shuffle": True, "dtype": "fp32"}
    error = product.refusal("train", output=tmp_path / "out", **flags)
    for words in ("makes samples has changed", "--restart-data", "--continue-data", "57%"):
        assert words in error
    again = product.train(tmp_path / "again", restart_data=True, **flags)
    assert again.column("tokens") == list(range(2, 16))
    on = product.train(tmp_path / "on", continue_data=True, **flags)
    assert on.column("tokens") == list(range(10, 16))
    assert on.column("step")[0] == 3
