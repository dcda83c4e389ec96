"""How long a token takes on a real GPU, for 256 sequences of Qwen3-1.7B's shape."""

import json
import tempfile

from harness import ZEROTRAIN, Workload, measure

SEQUENCES, PROMPT, TOKENS = 256, 512, 512
WEIGHT_BYTES = 2 * 1.72e9
CACHE_BYTES_OF_A_TOKEN = 28 * 2 * 8 * 128 * 2


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(folder, shape="qwen3-1.7b", device="cuda")
        workload.prepare()
        prompts = workload.path("prompts.jsonl")
        prompts.write_text(f"{json.dumps({'prompt_ids': [7] * PROMPT})}\n" * SEQUENCES)
        command = [ZEROTRAIN, "generate", "--model", workload.path("start/model"), "--nproc", 1]
        command += ["--data", prompts, "--output", workload.path("answers.jsonl"), "--overwrite"]
        command += ["--device", "cuda", "--temperature", 1, "--max-sequences", SEQUENCES]
        first, both = (measure([*command, "--max-new-tokens", n]).seconds for n in (1, 1 + TOKENS))
    seconds = (both - first) / TOKENS
    moved = WEIGHT_BYTES + SEQUENCES * (PROMPT + TOKENS / 2) * CACHE_BYTES_OF_A_TOKEN
    print(f"{seconds * 1e3:.2f} ms a token: {SEQUENCES / seconds:.0f} tokens/s, and")
    print(f"{moved / seconds / 1e9:.0f} GB/s of weights and cache")


if __name__ == "__main__":
    main()
