"""Writes valid inputs for each fuzz target to start from: seeds.py FOLDER."""

import gzip
import io
import json
import pickle
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
sys.path.append(str(ROOT / "tests" / "e2e"))

import safetensors.torch  # noqa: E402
import tiny  # noqa: E402
import tokenizer_styles  # noqa: E402
import torch  # noqa: E402


def configs():
    yield from (file.read_text() for file in (ROOT / "configs").glob("*.json"))
    for kind in ("WarmupCosineLR", "OneCycle", "LRRangeTest"):
        rates = {"cycle_min_lr": 0, "cycle_max_lr": "1e-3", "warmup_num_steps": 0.1}
        yield json.dumps(
            {"scheduler": {"type": kind, "params": rates}, "optimizer": {"type": "SGD"}}
        )
    specs = {"layer_specs": [{"patterns": [".*"], "partition_type": "row"}]}
    yield json.dumps({"tensor_parallel": {"autotp_size": 2, "partition_config": specs}})
    yield '{/* */ "zero_optimization": true, "zerotrain": {"lora_rank": 2, "dtype": "fp16"},} // x'


def tokenizers():
    for style in tokenizer_styles.STYLES:
        description = json.loads(tokenizer_styles.trained(style).to_str())
        vocabulary = {token: i for i, token in enumerate(["a", "b", "ab", "▁", "<unk>", "<0x0A>"])}
        description["model"] |= {"vocab": vocabulary, "merges": [["a", "b"]]}
        del description["added_tokens"][6:]
        yield json.dumps(description) + "\0 ab <mask> é\n[word]12"


def seeds():
    tensors = {"a": torch.ones(2, 3), "b": torch.ones(1, dtype=torch.bfloat16)}
    saved = io.BytesIO()
    torch.save(tensors, saved)
    templates = FIXTURES / "chat-templates"
    chat = {"messages": [{"role": "user", "content": "é", "weight": 0}], "tools": "[]"}
    records = [chat, {"instruction": "a", "output": 1, "history": [["b", "c"]]}]
    return {
        "config": configs(),
        "trainer-arguments": [
            "learning_rate: 2.0e-5\nlr_scheduler_type: cosine_with_min_lr\n"
            "lr_scheduler_kwargs:\n  min_lr_rate: 0.1\nwarmup_ratio: 0.03\nbf16: true\n",
            "use_peft: true\nlora_target_modules: [q_proj, v_proj]\nsave_strategy: epoch\n"
            "loss_type: apo_zero\nbeta: 0.1\nper_device_train_batch_size: 2\n",
        ],
        "model-config": [json.dumps({"model_type": t} | s) for t, s in tiny.MODELS.values()],
        "safetensors": [safetensors.torch.save(tensors, {"format": "pt"})],
        "manifest": [(FIXTURES / "checkpoint-v1" / "manifest.json").read_bytes()[29:]],
        "pickle": [saved.getvalue(), *(pickle.dumps([records, {1.5}, Path], p) for p in (2, 4, 5))],
        "tokenizer": tokenizers(),
        "template": [file.read_text() for file in templates.glob("*.jinja")]
        + json.loads((templates / "snippets.json").read_text()),
        "data": [
            json.dumps(records).encode("utf-16"),
            gzip.compress(json.dumps(chat).encode()),
            "\n".join(map(json.dumps, records)),
        ],
    }


if __name__ == "__main__":
    for target, inputs in seeds().items():
        folder = Path(sys.argv[1], target)
        folder.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(inputs):
            (folder / f"seed-{number}").write_bytes(
                seed.encode() if isinstance(seed, str) else seed
            )
