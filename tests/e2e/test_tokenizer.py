"""Our token ids must equal those of the `tokenizers` library."""

import json
import random
import subprocess
from pathlib import Path

import huggingface_hub
import product
import pytest
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

FRAGMENTS = [
    *["the", "The", "tide", " turned", "it's", "I'LL", "'re", "don’t", "0", "123456", "3.14", "½"],
    *[" ", "  ", "    ", "\t", "\n", "\r\n", "\n\n", "\u00a0", "\u2003", "\u180e", "\u0085", "\0"],
    *["é", "e\u0301", "ß", "İ", "ﬁ", "Привет", "مرحبا", "٣", "नमस्ते", "日本語", "한국어", "。"],
    *["🙂", "👩‍👩‍👧", "!?", "...", "->", "(x)", "$", "a" * 300, "\u200b", "\x1c"],
    *["<|endoftext|>", "<|im_start|>", "<s>", "<mask>", "[word]", "[word]s", "<|endoftext"],
]

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def texts():
    rng = random.Random(0)
    mixed = ["".join(rng.choices(FRAGMENTS, k=rng.randint(0, 30))) for _ in range(2000)]
    return mixed + [file.read_text() for file in sorted(product.ROOT.glob("runtime/*.cpp"))]


def split_then_bytes():
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(LLAMA3_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


def trained(style):
    tokenizer = Tokenizer(models.BPE(ignore_merges=style == "llama3"))
    tokenizer.pre_tokenizer = split_then_bytes()
    if style == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    if style == "prefix-space":
        steps = [pre_tokenizers.Digits(), pre_tokenizers.ByteLevel(add_prefix_space=True)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    trainer = trainers.BpeTrainer(
        vocab_size=1500,
        special_tokens=["<s>", "<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts(), trainer)
    tokenizer.add_tokens(
        [AddedToken("<mask>", lstrip=True, rstrip=True), AddedToken("[word]", single_word=True)]
    )
    if style == "llama3":
        template = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer


def assert_same_ids(folder):
    samples = texts()
    done = subprocess.run(
        [product.BIN / "print_token_ids", folder],
        input="".join(json.dumps(text) + "\n" for text in samples),
        capture_output=True,
        text=True,
        check=True,
    )
    expected = Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(samples)
    for text, line, encoding in zip(samples, done.stdout.splitlines(), expected, strict=True):
        assert json.loads(line) == encoding.ids, repr(text[:500])


@pytest.mark.parametrize("style", ["llama3", "qwen2", "prefix-space"])
def test_tokenizers_in_each_style(tmp_path, style):
    trained(style).save(str(tmp_path / "tokenizer.json"))
    assert_same_ids(tmp_path)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_real_tokenizers(name):
    try:
        file = huggingface_hub.hf_hub_download(name, "tokenizer.json")
    except OSError as error:
        pytest.skip(f"the hub does not serve {name}: {error}")
    assert_same_ids(Path(file).parent)
