"""GRPO on CPU ranks beside TRL's GRPOTrainer, and the gain from sharing each prompt."""

import tempfile
from pathlib import Path
from typing import Any

from harness import HERE, print_table
from rollouts import HEADER, parser_for, rows_of, time_trl, time_zerotrain, write_prompts

ANSWERS = 8
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "": {},
    ", continuous batching": {"use_transformers_continuous_batching": True},
}


def main() -> None:
    parser = parser_for(__doc__)
    for name, default in (("prompts", 4), ("prompt-tokens", 96), ("new-tokens", 48)):
        parser.add_argument("--" + name, type=int, default=default)
    options = parser.parse_args()
    count, new_tokens = options.prompts, options.new_tokens
    flags = [
        "--objective",
        "grpo",
        "--reward",
        f"{HERE}/noise_reward.py:noise",
        "--dtype",
        options.dtype,
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = write_prompts(folder / "prompts.jsonl", count * options.steps, options.prompt_tokens)
        ours = [
            time_zerotrain(
                folder, ranks, count, [*flags, "--data", data, "--max-new-tokens", new_tokens]
            )
            for ranks in options.ranks
        ]
        arguments = {
            "max_completion_length": new_tokens,
            "num_generations": ANSWERS,
            "num_train_epochs": 1,
            "shuffle_dataset": False,
        }
        job = {"data": str(data), "dtype": options.dtype}
        peers = [
            time_trl(
                "grpo", folder, ranks, count * ANSWERS, job | {"arguments": arguments | more}, note
            )
            for note, more in TRL_SETTINGS.items()
            for ranks in options.ranks[: 1 if more else None]
        ]
        print_table(HEADER, rows_of(ours, peers))

        flags += ["--data", write_prompts(data, count * options.steps, 128), "--max-new-tokens", 32]
        shared, unshared = (
            time_zerotrain(folder, 1, count, [*flags, *more]).median("training_s")
            for more in ([], ["--no-shared-prefixes"])
        )
    print(
        f"\nWith prompts of 128 tokens and answers of 32, the training phase takes {shared:.2f} s."
    )
    print(
        f"Without shared prefixes it takes {unshared:.2f} s, or {unshared / shared:.2f} times that."
    )


if __name__ == "__main__":
    main()
