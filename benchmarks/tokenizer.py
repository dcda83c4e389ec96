"""Megabytes of text a second on one core: `zerotrain data`, and Hugging Face's `tokenizers`."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from harness import HERE, ZEROTRAIN, measure, print_table

sys.path.append(str(HERE.parent / "tests" / "e2e"))
os.environ["RAYON_NUM_THREADS"] = "1"

MODEL = {"model_type": "gpt2", "vocab_size": 1 << 18, "n_positions": 1 << 16}


def main() -> None:
    import tokenizer_styles
    from tokenizers import Tokenizer

    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    tokenizers = {
        name: Tokenizer.from_pretrained(name)
        for name in ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"]
    }
    tokenizers |= {
        f"In the style of {s}": tokenizer_styles.trained(s) for s in ["qwen", "mistral", "gemma"]
    }
    texts = tokenizer_styles.texts(8)
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(MODEL))
        for file, part in (("all.jsonl", texts), ("one.jsonl", texts[-1:])):
            (folder / file).write_text(
                "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in part)
            )
        for label, tokenizer in tokenizers.items():
            tokenizer.save(str(folder / "tokenizer.json"))
            whole, idle = (
                measure(
                    [ZEROTRAIN, "data", folder / file, "--model", folder, "--data-cache", folder]
                ).seconds
                for file in ("all.jsonl", "one.jsonl")
            )
            start = time.perf_counter()
            tokenizer.encode_batch_fast(texts)
            seconds = (whole - idle, time.perf_counter() - start)
            rows.append([label, *(f"{megabytes / s:.1f} MB/s" for s in seconds)])
    print_table([f"{megabytes:.1f} MB", "zerotrain", "tokenizers"], rows)


if __name__ == "__main__":
    main()
