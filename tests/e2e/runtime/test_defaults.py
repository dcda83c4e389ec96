"""The one default learning rate, and checkpoints that record no precision."""

import json

import product
import pytest
import torch
import xxhash

DECAYING = {"scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 0}}}
NAMED = {"optimizer": {"type": "AdamW"}}


@pytest.mark.parametrize(
    "config", [{}, NAMED, {"optimizer": {"params": {"weight_decay": 0.1}}}, DECAYING]
)
def test_there_is_one_default_learning_rate(harness, out, config):
    assert product.train(out, config, **harness.flags(max_steps=1)).column("lr") == [5e-5]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"optimizer": {"params": {"learning_rate": 1e-4}}}, ["params.learning_rate", "lr"]),
        ({"scheduler": {"type": "warmuplr", "params": {"warmup_steps": 9}}}, ["warmup_num_steps"]),
        (
            {"scheduler": {"type": "WarmupLR", "params": {"total_num_steps": 9}}},
            ["total_num_steps"],
        ),
        ({"optimizer": {"type": "OneBitAdam", "params": {"freeze_step": 9}}}, ["OneBitAdam"]),
    ],
)
def test_an_unknown_parameter_is_an_error(harness, tmp_path, out, config, words):
    file = product.write_json(tmp_path / "config.json", config)
    error = product.refusal("train", **harness.flags(output=out, config=file))
    assert all(word in error for word in words), error


def as_released(checkpoint, export_dtype=None):
    """Takes out what the first release did not record."""
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    del manifest["checksum"], manifest["dtype"], manifest["data"]["rules"]
    for tensor in manifest["tensors"]:
        tensor["export_dtype"] = export_dtype or tensor["export_dtype"]
    covered = '",' + json.dumps(manifest)[1:]
    checksum = xxhash.xxh3_64_hexdigest(covered.encode())
    (checkpoint / "manifest.json").write_text('{"checksum":"' + checksum + covered)
    return checkpoint


def test_an_old_checkpoint_is_consolidated_without_loss(harness, tmp_path, out):
    run = harness.train(out, max_steps=1, save_steps=1)
    product.run(
        "consolidate", as_released(out / "checkpoints" / "step-1", "bf16"), tmp_path / "whole"
    )
    torch.testing.assert_close(
        product.read_weights(tmp_path / "whole"), run.weights, rtol=0, atol=0
    )
