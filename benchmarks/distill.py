"""Distillation on CPU ranks, beside TRL's GKDTrainer on given text and its DistillationTrainer."""

import tempfile
from pathlib import Path

from harness import print_table
from rollouts import (
    HEADER,
    parser_for,
    rows_of,
    stretches,
    time_trl,
    time_zerotrain,
    write_prompts,
    write_records,
)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, default in (
        ("samples", 8),
        ("tokens", 256),
        ("prompt-tokens", 48),
        ("new-tokens", 48),
    ):
        parser.add_argument("--" + name, type=int, default=default)
    options = parser.parse_args()
    count = options.samples * options.steps
    flags = ["--objective", "distill", "--teacher", options.teacher, "--dtype", options.dtype]
    on_policy = ["--on-policy", "--divergence", "reverse", "--max-new-tokens", options.new_tokens]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        text = write_records(
            folder / "text.jsonl", [{"input_ids": ids} for ids in stretches(count, options.tokens)]
        )
        prompts = write_prompts(folder / "prompts.jsonl", count, options.prompt_tokens)
        for kind, data, our_flags, arguments in (
            ("given text", text, [], {}),
            ("on-policy", prompts, on_policy, {"max_completion_length": options.new_tokens}),
        ):
            job = {
                "data": str(data),
                "dtype": options.dtype,
                "teacher": options.teacher,
                "arguments": arguments | {"num_train_epochs": 1},
            }
            ours = [
                time_zerotrain(folder, ranks, options.samples, [*flags, *our_flags, "--data", data])
                for ranks in options.ranks
            ]
            peers = [time_trl(kind, folder, ranks, options.samples, job) for ranks in options.ranks]
            print_table([kind.capitalize(), *HEADER[1:]], rows_of(ours, peers))
            print()


if __name__ == "__main__":
    main()
