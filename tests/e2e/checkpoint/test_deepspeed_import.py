"""Reading folders that real DeepSpeed wrote, mostly with `consolidate`."""

import os
import pickle
import shutil
import zipfile
from pathlib import Path

import oracle
import product
import pytest
import real_deepspeed
import torch
from safetensors.torch import load_file

pytestmark = pytest.mark.xdist_group("deepspeed")

UNTIED = "llama-untied-biased"
# AutoTP cases come last, since DeepSpeed keeps its groups for the life of the process.
CASES = {
    "stage1": {"model": "gpt2", "stage": 1, "dtype": "float32"},
    "stage1-buffers": {"model": "glm4-moe", "stage": 1, "dtype": "float32", "frozen": "layers.0."},
    "stage3-buffers": {"model": "glm4-moe", "stage": 3, "dtype": "float32"},
    "stage2": {"model": "llama", "stage": 2, "dtype": "bfloat16", "frozen": "layers.1."},
    "stage3": {"model": "llama", "stage": 3, "dtype": "bfloat16", "frozen": "layers.1."},
    "stage2-autotp": {"model": UNTIED, "stage": 2, "dtype": "bfloat16", "tp": 2},
    "stage3-autotp": {"model": UNTIED, "stage": 3, "dtype": "float32", "tp": 2},
}


@pytest.fixture(scope="module")
def saves(harness, tmp_path_factory):
    root = tmp_path_factory.mktemp("deepspeed")
    cases = {k: case | {"model": str(harness.model(case["model"]))} for k, case in CASES.items()}
    real_deepspeed.run(Path(__file__).with_name("deepspeed_saves.py"), root, cases, ranks=4)
    return root


@pytest.mark.parametrize("label", CASES)
def test_the_master_weights_come_out_bit_for_bit(harness, saves, out, label):
    model = harness.model(CASES[label]["model"])
    product.run("consolidate", saves / label, out, model=model)
    merged = dict(oracle.load(out).named_parameters())
    ranks = [load_file(file) for file in sorted((saves / label).glob("expected-*"))]
    assert merged.keys() == ranks[0].keys()
    sharded = 0
    for name, start in oracle.load(model).named_parameters():
        expected = ranks[0][name]
        if expected.shape != start.shape:
            sharded += 1
            dim = 1 if name.endswith(("o_proj.weight", "down_proj.weight")) else 0
            expected = torch.cat([rank[name] for rank in ranks], dim)
        assert torch.equal(merged[name], expected), name
        # One step moves no weight far, so the parts are also where transformers has them.
        assert (merged[name] - start).abs().max() < 0.02, name
    assert (sharded > 0) == ("tp" in CASES[label])


@pytest.mark.parametrize("label", ["stage1-buffers", "stage3-buffers"])
def test_the_buffers_come_out_too(harness, saves, out, label):
    model = harness.model(CASES[label]["model"])
    product.run("consolidate", saves / label, out, model=model)
    merged = dict(oracle.load(out).named_buffers())
    biases = {n: b for n, b in oracle.load(model).named_buffers() if "correction_bias" in n}
    assert biases and all(b.any() and torch.equal(merged[n], b) for n, b in biases.items())


def test_a_run_under_autotp_and_without_the_trainer_goes_on(harness, saves, tmp_path, out):
    """DeepSpeed took the first step, with the same sample on both data-parallel ranks."""
    recipe = oracle.Recipe(steps=3, batch=2, lr=1e-2, weight_decay=0.01, eps=1e-8, clip=1)
    samples = [{"input_ids": list(range(20))}] * 2
    data = product.write_jsonl(tmp_path / "data.jsonl", samples)
    run = harness.train(out, UNTIED, recipe, data=data, resume=saves / "stage3-autotp")
    unbroken = oracle.train(oracle.load(harness.model(UNTIED)), samples, recipe)
    unbroken.losses, unbroken.norms = unbroken.losses[1:], unbroken.norms[1:]
    oracle.assert_matches(oracle.trajectory_of(run), unbroken)
    assert "warning" not in run.log


@pytest.mark.parametrize("label", ["stage2", "stage3-autotp"])
@pytest.mark.parametrize("kept", [None, -200])
def test_a_missing_or_truncated_shard_is_named(harness, saves, tmp_path, out, label, kept):
    copy = shutil.copytree(saves / label, tmp_path / "copy")
    shard = sorted(copy.glob("*/*optim_states.pt"))[-1]
    shard.unlink() if kept is None else shard.write_bytes(shard.read_bytes()[:kept])
    model = harness.model(CASES[label]["model"])
    assert shard.name in product.refusal("consolidate", copy, out, model=model)
    assert not out.exists()


def test_a_flipped_bit_is_caught_by_the_archives_crc(harness, saves, tmp_path, out):
    copy = shutil.copytree(saves / "stage3", tmp_path / "copy")
    shard = sorted(copy.glob("*/*optim_states.pt"))[-1]
    weights = torch.load(shard, weights_only=False)["optimizer_state_dict"]["fp32_flat_groups"][0]
    data = bytearray(shard.read_bytes())
    data[data.index(weights[:64].detach().numpy().tobytes())] ^= 1
    shard.write_bytes(data)
    error = product.refusal("consolidate", copy, out, model=harness.model(CASES["stage3"]["model"]))
    assert shard.name in error and "CRC" in error


def test_the_model_must_be_named_and_must_fit(harness, saves, out):
    assert "--model" in product.refusal("consolidate", saves / "stage3", out)
    error = product.refusal("consolidate", saves / "stage3", out, model=harness.model("qwen2"))
    assert "shape" in error


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_is_never_executed(harness, tmp_path, out):
    (tmp_path / "step").mkdir()
    with zipfile.ZipFile(tmp_path / "step" / "mp_rank_00_model_states.pt", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps(MakesAFolder(tmp_path / "executed")))
    product.refusal("consolidate", tmp_path / "step", out, model=harness.model())
    assert not (tmp_path / "executed").exists()
