"""What is read back is checked, absurd sizes are refused at once, and text stays text."""

import json
import os
import random
import stat
import subprocess
import time

import letters
import product
import pytest
import tiny
import torch
from safetensors.torch import save_file


@pytest.fixture
def cached(harness, tmp_path):
    """Data that is large enough to be kept, and a way to read it."""
    data = tmp_path / "ids.bin"
    data.write_bytes(bytes(b for _ in range(4096) for b in (random.randrange(100), 0)) * 2100)
    flags = {"model": harness.model(), "data_cache": tmp_path / "cache", "samples": 1}
    return lambda file=data: product.run("data", file, json=True, **flags)


def test_a_damaged_token_cache_is_made_again(cached, tmp_path):
    expected = cached().stdout
    (entry,) = (tmp_path / "cache").iterdir()
    assert stat.S_IMODE(entry.stat().st_mode) == 0o600
    for place in (3, 40, entry.stat().st_size - 10**5):
        with entry.open("r+b") as file:
            flipped = os.pread(file.fileno(), 1, place)[0] ^ 64
            os.pwrite(file.fileno(), bytes([flipped]), place)
        done = cached()
        assert done.stdout == expected and "tokenised again" in done.stderr
    assert "using the tokens" in cached().stderr


def test_unused_tokens_expire_without_a_miss(cached, harness, tmp_path):
    cached()
    (entry,) = (tmp_path / "cache").iterdir()
    os.utime(entry, (0, time.time() - 31 * 86400))
    cached(harness.data)
    assert not entry.exists()


def test_a_pickled_models_crcs_are_checked(harness, tmp_path):
    model = tiny.make_model("llama")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    data = bytearray((tmp_path / "pytorch_model.bin").read_bytes())
    data[data.index(model.model.norm.weight.detach().numpy().tobytes())] ^= 1
    (tmp_path / "pytorch_model.bin").write_bytes(data)
    assert "CRC" in product.refusal("eval", model=tmp_path, data=harness.data, nproc=2)


@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        ({"num_hidden_layers": 10**7}, "num_hidden_layers"),
        ({"hidden_size": 2**24, "head_dim": 2}, "hidden_size"),
        ({"head_dim": 2**24}, "head_dim"),
        ({"hidden_size": 2**16, "intermediate_size": 2**24}, "parameters"),
    ],
)
def test_absurd_sizes_are_refused_at_once(harness, tmp_path, sizes, words):
    config = json.loads((harness.model() / "config.json").read_text())
    product.write_json(tmp_path / "config.json", config | sizes)
    assert words in product.refusal("plan", model=tmp_path)


def test_too_many_ranks_are_refused_before_any_starts(harness, out):
    assert "--nproc is 1000" in product.refusal("train", **harness.flags(output=out, nproc=1000))


def test_escape_codes_never_reach_the_terminal(harness, tmp_path, out):
    evil = "\x1b]0;x\x07\x9b2J\r"
    model = tmp_path / "model"
    tiny.make_model("llama").save_pretrained(model)
    save_file(product.read_weights(model) | {evil: torch.ones(1)}, model / "model.safetensors")
    chat = product.write_jsonl(
        tmp_path / "chat.jsonl", [{"messages": [{"role": evil, "content": "x"}]}]
    )
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    (tmp_path / "raises.jinja").write_text("{{ raise_exception('" + evil + "') }}")
    cases = [
        {"model": model, "output": tmp_path / evil},
        {"data": chat, "chat_template": "chatml"},
        {"data": tmp_path / evil / "missing"},
        {"config": product.write_json(tmp_path / "config.json", {evil: 1})},
        {
            "data": product.write_jsonl(tmp_path / "c.jsonl", [{"messages": turns}]),
            "chat_template": tmp_path / "raises.jinja",
        },
    ]
    for case in cases:
        line = product.command_line(
            "train", **harness.flags(output=out, max_steps=1, overwrite=True) | case
        )
        done = subprocess.run(line, capture_output=True)
        shown = (done.stdout + done.stderr).decode()
        assert "2J" in shown.upper() and not set(shown) & set("\x1b\x07\x9b\r"), shown


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-8"])
def test_marked_files_give_what_clean_ones_do(tmp_path, encoding):
    """Some pairs of surrogates lie across the reader's chunks."""
    model = letters.save(tmp_path / "model")
    text = "a🌊\n" * 40_000
    (tmp_path / "clean.txt").write_text(text)
    expected = letters.preview(model, tmp_path / "clean.txt")
    (tmp_path / "marked.txt").write_bytes(("\ufeff" + text).encode(encoding))
    (model / "config.json").write_bytes(
        ("\ufeff" + (model / "config.json").read_text()).encode(encoding)
    )
    assert letters.preview(model, tmp_path / "marked.txt") == expected
    (tmp_path / "broken.txt").write_bytes("\ufeffa\nb\n\ud83cc".encode(encoding, "surrogatepass"))
    assert "line 3" in product.refusal("data", tmp_path / "broken.txt", model=model)
