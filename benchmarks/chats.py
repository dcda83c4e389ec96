"""How the time to prepare a chat grows with its turns, for the same text in all."""

import json
import sys
import tempfile
from pathlib import Path

from harness import HERE, ZEROTRAIN, measure, print_table

sys.path.append(str(HERE.parent / "tests" / "e2e"))

TEMPLATES = HERE.parent / "tests" / "fixtures" / "chat-templates"
ALL_TURNS = 64_000
TURNS = (40, 250, 1000, 4000)


def write_chats(path: Path, turns: int) -> None:
    messages = [
        {"role": ("user", "assistant")[i % 2], "content": f"High water number {i} is at noon."}
        for i in range(turns)
    ]
    path.write_text((json.dumps({"messages": messages}) + "\n") * (ALL_TURNS // turns))


def main() -> None:
    import tokenizer_styles

    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = {"model_type": "gpt2", "vocab_size": 1 << 14, "n_positions": 1 << 20}
        (folder / "config.json").write_text(json.dumps(model))
        tokenizer_styles.trained("llama3").save(str(folder / "tokenizer.json"))
        data = folder / "chats.jsonl"
        for template in map(Path, sys.argv[1:] or ["chatml", str(TEMPLATES / "llama3.jinja")]):
            seconds = []
            for turns in TURNS:
                write_chats(data, turns)
                flags = ["--model", name, "--chat-template", str(template), "--samples", "0"]
                seconds.append(measure([ZEROTRAIN, "data", data, *flags]).seconds)
            rows.append([template.stem, *(f"{s:.2f} s, {s / seconds[0]:.2f}x" for s in seconds)])
    print_table([f"{ALL_TURNS} turns, in chats of", *map(str, TURNS)], rows)


if __name__ == "__main__":
    main()
