"""Our token ids must equal those of the `tokenizers` library."""

import json
import subprocess
from pathlib import Path

import huggingface_hub
import product
import pytest
import tokenizer_styles
from tokenizers import Tokenizer

SIZES = pytest.mark.parametrize("megabytes", [0.5, pytest.param(5, marks=pytest.mark.full)])


def assert_same_ids(folder, megabytes):
    samples = tokenizer_styles.texts(megabytes)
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


@SIZES
@pytest.mark.parametrize("style", tokenizer_styles.STYLES)
def test_tokenizers_in_each_style(tmp_path, style, megabytes):
    tokenizer_styles.trained(style).save(str(tmp_path / "tokenizer.json"))
    assert_same_ids(tmp_path, megabytes)


@SIZES
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2", "FacebookAI/roberta-base"]
)
def test_real_tokenizers(name, megabytes):
    try:
        file = huggingface_hub.hf_hub_download(name, "tokenizer.json")
    except OSError as error:
        pytest.skip(f"the hub does not serve {name}: {error}")
    assert_same_ids(Path(file).parent, megabytes)
