"""Exports on their way to a server. llama.cpp's own converter and server run under --full."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import urllib.request
from pathlib import Path

import letters
import product
import pytest
import tiny
import transformers
from jobs import free_port, wait_until

GUIDE = "docs/guides/serving.md"
CHATS = {"Say hello": "Hello <tag> there", "Count to three": "one two three"}
CHAT_TOKENS = ["<|im_start|>", "<|im_end|>"]


def test_no_folder_is_named_like_a_gguf_file(harness, tmp_path):
    for error in (
        product.refusal("consolidate", harness.model(), tmp_path / "model.gguf"),
        product.refusal("train", **harness.flags(output=tmp_path / "model.GGUF")),
    ):
        assert "convert_hf_to_gguf.py" in error and GUIDE in error
    assert (product.ROOT / GUIDE).exists() and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("family", "flags", "cause"),
    [
        ("llama", {}, None),
        ("llama", {"trainable_tokens": [5]}, "token rows"),
        ("llama", {"modules_to_save": "norm"}, "saved modules"),
        ("llama", {"lora_rank": 513}, "rank above 512"),
        ("llama-64", {"quantize_base": "nf4"}, "NF4 values"),
        ("mixtral", {}, "adapters of experts"),
    ],
)
def test_an_adapter_that_must_be_merged_says_so(harness, tmp_path, family, flags, cause):
    flags = harness.flags(family, lora_rank=2, max_steps=1, save_steps=1) | flags
    with contextlib.chdir(tmp_path):
        logs = [
            product.run("train", output="it's out", **flags).stderr,
            product.run("consolidate", "it's out", "again", adapter_only=True).stderr,
        ]
        notes = [re.findall(f"(.*)`zerotrain (.*)`; see {GUIDE}", log) for log in logs]
        assert [len(found) for found in notes] == [1 if cause else 0] * 2
        for reason, command in notes[0]:
            assert cause in reason
            assert GUIDE not in product.run(*shlex.split(command)).stderr
            assert Path("merged/model.safetensors").exists()


def test_new_tokens_are_listed_beside_a_sentencepiece_model(tmp_path, out):
    base = letters.save(tmp_path / "base", weights=True)
    (base / "tokenizer.model").write_bytes(b"never read")
    settings = json.loads((base / "tokenizer_config.json").read_text())
    product.write_json(base / "special_tokens_map.json", {"eos_token": settings.pop("eos_token")})
    product.write_json(base / "tokenizer_config.json", settings)
    flags = training(tmp_path, CHATS) | {"max_steps": 1}
    product.run("train", model=base, output=out, add_tokens=["<tag>"], **flags)
    listed = json.loads((out / "model/tokenizer_config.json").read_text())["added_tokens_decoder"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "model")
    assert listed["260"]["content"] == "<tag>" and tokenizer.encode("<tag>") == [256, 260]
    assert tokenizer.eos_token == "<eos>"


def test_the_guides_code_gives_our_answer(tmp_path):
    model = letters.save(tmp_path / "merged", weights=True)
    (code,) = re.findall("^```py\n(.*?)^```", (product.ROOT / GUIDE).read_text(), re.M | re.S)
    with contextlib.chdir(tmp_path):
        exec(code, names := {})
    flags = {"prompt": names["chat"][0]["content"], "temperature": 0, "max_new_tokens": 20}
    ours = product.run_json("generate", model=model, chat=True, **flags)
    assert names["tokens"][0].tolist() == ours["prompt_token_ids"] + ours["token_ids"]


def tool(variable):
    if variable not in os.environ:
        pytest.skip(f"{variable} is not set; scripts/test --full installs llama.cpp")
    return Path(os.environ[variable])


def convert(script, folder, *options):
    """Runs one of llama.cpp's converters. Returns its run, and the file that it was to write."""
    file = folder.with_suffix(".gguf")
    line = [sys.executable, tool("LLAMA_CPP_CONVERTER").with_name(script), folder, *options]
    line += ["--outfile", file, "--outtype", "f32"]
    return subprocess.run(line, capture_output=True, text=True, timeout=product.TIMEOUT_S), file


def gguf_of(folder, *options, script="convert_hf_to_gguf.py"):
    done, file = convert(script, folder, *options)
    assert done.returncode == 0, done.stderr
    return file


@contextlib.contextmanager
def llama_server(gguf, *options):
    """Gives a function that posts a request to the server."""
    port = free_port()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        with direct.open(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode(), 60) as reply:
            return json.load(reply)

    def is_ready():
        assert server.poll() is None, gguf.with_suffix(".log").read_text()
        with contextlib.suppress(OSError):
            return post("tokenize", content="a")

    line = [tool("LLAMA_CPP_SERVER"), "-m", gguf, "--port", str(port), "--threads", "1"]
    with gguf.with_suffix(".log").open("w") as log:
        server = subprocess.Popen([*line, "--special", *options], stdout=log, stderr=log)
    try:
        wait_until(is_ready)
        yield post
    finally:
        server.kill()
        server.wait()


def save_bpe_tokenizer(folder):
    """The converter knows only published BPE tokenizers."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"the tokenizer cannot be downloaded: {error}")
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_sentencepiece_tokenizer(folder):
    """As Llama 2's, it has a tokenizer.model, which the converter prefers to tokenizer.json."""
    sentencepiece = pytest.importorskip("sentencepiece")
    folder.mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*CHATS, *CHATS.values(), "user assistant"]),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    tokenizer.save_pretrained(folder)
    return tokenizer


def training(folder, chats):
    """The flags with which a tiny model learns the chats by heart."""
    records = [{"instruction": prompt, "output": answer} for prompt, answer in chats.items()]
    data = product.write_jsonl(folder / "chats.jsonl", records)
    return {"data": data, "lr": 1e-2, "max_steps": 80, "micro_batch": 2, "dtype": "fp32"}


def trained(folder, save_tokenizer, **flags):
    """Teaches a tiny model the chats, and returns the run's folder."""
    tokenizer = save_tokenizer(folder / "base")
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 256}
    sizes |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    tiny.make_model("llama-64", **sizes).save_pretrained(folder / "base")
    flags = training(folder, CHATS) | {"chat_template": "chatml"} | flags
    product.run("train", model=folder / "base", output=folder / "out", **flags)
    return folder / "out"


def assert_same_answers(model, gguf, *options, chats=CHATS):
    """The server must make our prompt of a chat, give our answer token for token, and stop."""
    with llama_server(gguf, *options) as post:
        for prompt, answer in chats.items():
            ours = product.run_json(
                "generate", model=model, prompt=prompt, chat=True, temperature=0
            )
            assert ours["text"] == answer and ours["ended"]
            chat = [{"role": "user", "content": prompt}]
            text = post("apply-template", messages=chat)["prompt"]
            assert (
                post("tokenize", content=text, add_special=True)["tokens"]
                == ours["prompt_token_ids"]
            )
            request = {"messages": chat, "temperature": 0, "max_tokens": 40, "logprobs": True}
            (theirs,) = post("v1/chat/completions", **request)["choices"]
            assert [token["id"] for token in theirs["logprobs"]["content"]] == ours["token_ids"]
            assert theirs["finish_reason"] == "stop"
            assert theirs["message"]["content"].startswith(answer)


def overrides(*settings):
    assert all(setting.split(":")[0] in (product.ROOT / GUIDE).read_text() for setting in settings)
    return ["--override-kv", ",".join(f"tokenizer.ggml.{setting}" for setting in settings)]


@pytest.mark.full
@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
def test_llama_cpp_answers_with_new_tokens_and_a_new_template(tmp_path, kind):
    save = save_bpe_tokenizer if kind == "bpe" else save_sentencepiece_tokenizer
    model = trained(tmp_path, save, add_tokens=[*CHAT_TOKENS, "<tag>"]) / "model"
    options = overrides("add_bos_token=bool:false", "add_space_prefix=bool:false")
    assert_same_answers(model, gguf_of(model), *([] if kind == "bpe" else options))


@pytest.mark.full
def test_llama_cpp_stops_at_a_templates_own_token_when_told(tmp_path):
    template = tmp_path / "own.jinja"
    template.write_text(letters.template().replace("<end>", "<done>"))
    flags = {"chat_template": template, "add_tokens": ["<go>", "<done>", "<tag>"]}
    model = trained(tmp_path, save_bpe_tokenizer, **flags) / "model"
    end = json.loads((model / "generation_config.json").read_text())["eos_token_id"][0]
    assert_same_answers(model, gguf_of(model), *overrides(f"eot_token_id=int:{end}"))


@pytest.mark.full
def test_llama_cpp_takes_a_plain_adapter_and_needs_token_rows_merged(tmp_path):
    base = trained(tmp_path, save_bpe_tokenizer, add_tokens=[*CHAT_TOKENS, "<tag>"]) / "model"
    swapped = dict(zip(CHATS, reversed(CHATS.values()), strict=True))
    flags = training(tmp_path, swapped) | {"model": base, "lora_rank": 4, "lr": 3e-3}
    product.run("train", output=tmp_path / "plain", **flags)
    adapter = tmp_path / "plain/adapter"
    lora = gguf_of(adapter, "--base", base, script="convert_lora_to_gguf.py")
    assert_same_answers(adapter, gguf_of(base), "--lora", lora, chats=swapped)

    product.run("train", output=tmp_path / "rows", add_tokens=["<new>"], **flags)
    adapter = tmp_path / "rows/adapter"
    refused, _ = convert("convert_lora_to_gguf.py", adapter, "--base", base)
    assert refused.returncode != 0 and "Not a lora_A or lora_B tensor" in refused.stderr
    product.run("consolidate", adapter, tmp_path / "merged")
    assert_same_answers(adapter, gguf_of(tmp_path / "merged"), chats=swapped)
