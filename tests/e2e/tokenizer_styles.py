"""Text with all that is awkward, and small tokenizers in each family's style, trained on it."""

import json
import random
import sysconfig
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

FRAGMENTS = [
    *["the", "The", "tide", " turned", "it's", "I'LL", "'re", "don’t", "0", "123456", "3.14", "½"],
    *[" ", "  ", "    ", "\t", "\n", "\r\n", "\n\n", "\u00a0", "\u2003", "\u180e", "\u0085", "\0"],
    *["é", "e\u0301", "ß", "İ", "ﬁ", "Привет", "مرحبا", "٣", "नमस्ते", "日本語", "한국어", "。"],
    *["🙂", "👩‍👩‍👧", "!?", "...", "->", "(x)", "$", "a" * 300, "\u200b", "\x1c"],
    *[
        "<|endoftext|>",
        "<|im_start|>",
        "<s>",
        "<mask>",
        "[word]",
        "[word]s",
        "▁",
        "<unused7>",
        "<|endoftext",
    ],
]

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def texts(megabytes):
    """Half is a mix of the fragments and of random CJK; the rest is Python's own code and prose."""
    rng = random.Random(0)
    mixed = []
    for _ in range(int(3000 * megabytes)):
        han = "".join(chr(rng.randrange(0x4E00, 0x5100)) for _ in range(rng.randint(0, 9)))
        mixed.append("".join(rng.choices([*FRAGMENTS, han, han, han], k=rng.randint(0, 30))))
    library = Path(sysconfig.get_path("stdlib"))
    prose = (library / "pydoc_data" / "topics.py").read_text()[: int(250_000 * megabytes)]
    code = "".join(file.read_text() for file in sorted(library.glob("[a-i]*.py")))
    whole = prose + code[: int(250_000 * megabytes)]
    return mixed + [whole[at : at + 5000] for at in range(0, len(whole), 5000)]


WORDS_THEN_BYTES = pre.Sequence(
    [
        pre.Split(Regex(LLAMA3_WORDS), "isolated"),
        pre.ByteLevel(add_prefix_space=False, use_regex=False),
    ]
)
MARK_SPACES = normalizers.Replace(" ", "▁")

# name: (normalizer, pre-tokenizer)
BYTE_LEVEL = {
    "llama3": (None, WORDS_THEN_BYTES),
    "qwen": (normalizers.NFC(), WORDS_THEN_BYTES),
    "neox": (normalizers.NFC(), pre.ByteLevel(add_prefix_space=False)),
    "prefix-space": (None, pre.Sequence([pre.Digits(), pre.ByteLevel(add_prefix_space=True)])),
}
SENTENCEPIECE = {
    "phi3": (normalizers.Sequence([normalizers.Prepend("▁"), MARK_SPACES]), None),
    "mistral": (None, pre.Metaspace(prepend_scheme="first", split=False)),
    "gemma": (MARK_SPACES, pre.Split(" ", "merged_with_previous")),
}
WITH_UNKNOWNS = {
    "metaspace": (
        normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase(), normalizers.Strip()]),
        pre.Metaspace(),
    ),
    "splits": (
        normalizers.Replace(Regex(" {2,}"), " "),
        pre.Sequence(
            [
                pre.Split("\n", "merged_with_previous"),
                pre.Split(Regex("[^t]+"), "merged_with_next", invert=True),
                pre.Punctuation("contiguous"),
                pre.WhitespaceSplit(),
            ]
        ),
    ),
}
STYLES = BYTE_LEVEL | SENTENCEPIECE | WITH_UNKNOWNS


def trained(style):
    unknowns = {} if style in BYTE_LEVEL else {"unk_token": "<unk>", "fuse_unk": style != "splits"}
    fallback = style in SENTENCEPIECE
    tokenizer = Tokenizer(
        models.BPE(ignore_merges=style == "llama3", byte_fallback=fallback, **unknowns)
    )
    tokenizer.normalizer, tokenizer.pre_tokenizer = STYLES[style]
    trainer = trainers.BpeTrainer(
        vocab_size=1500,
        special_tokens=["<s>", "<|endoftext|>", "<unk>"]
        + [f"<0x{b:02X}>" for b in range(256)] * fallback,
        initial_alphabet=pre.ByteLevel.alphabet() if style in BYTE_LEVEL else [],
        limit_alphabet=300,
        max_token_length=16,
        show_progress=False,
    )
    tokenizer.train_from_iterator([text[:500] for text in texts(0.2)], trainer)
    description = json.loads(tokenizer.to_str())
    del description["added_tokens"][3:]  # the bytes belong to the vocabulary alone
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.add_tokens(
        [AddedToken("<mask>", lstrip=True, rstrip=True), AddedToken("[word]", single_word=True)]
    )
    if style == "neox":
        tokenizer.add_tokens([" " * n for n in range(2, 25)])
    if style == "gemma":
        tokenizer.add_special_tokens([f"<unused{n}>" for n in range(7000)] + ["\n", "\n\n", "▁▁"])
    if style == "llama3" or fallback:
        template = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer
