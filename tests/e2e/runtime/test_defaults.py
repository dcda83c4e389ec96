"""The one default rate, and what a checkpoint from before the present defaults is told."""

import json
import shutil

import product
import pytest
import tiny
import torch
import xxhash

DECAYING = {"scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 0}}}
NAMED = {"optimizer": {"type": "AdamW"}}


@pytest.mark.parametrize(
    "config", [{}, NAMED, {"optimizer": {"params": {"weight_decay": 0.1}}}, DECAYING]
)
def test_there_is_one_default_rate(workshop, out, config):
    assert product.train(out, config, **workshop.flags(max_steps=1)).column("lr") == [5e-5]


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
def test_an_unknown_parameter_is_an_error(workshop, tmp_path, out, config, words):
    file = product.write_json(tmp_path / "config.json", config)
    error = product.refusal("train", **workshop.flags(output=out, config=file))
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


@pytest.mark.parametrize(
    ("config", "warns"),
    [
        ({}, False),
        (NAMED, True),
        (DECAYING, True),
        ({"optimizer": {"params": {"lr": "auto"}}}, False),
    ],
)
def test_a_resume_names_the_flag_that_keeps_the_old_rate(tmp_path, config, warns):
    fixtures = product.ROOT / "tests" / "fixtures"
    inputs = fixtures / "checkpoint-v1-inputs"
    flags = {"model": inputs, "data": inputs / "data.jsonl", "resume": fixtures / "checkpoint-v1"}
    flags |= {"no_shuffle": True, "max_steps": 4}
    assert ("--lr 0.001" in product.train(tmp_path / "a", config, **flags).log) == warns
    assert "warning" not in product.train(tmp_path / "b", config, lr=0.001, **flags).log


def test_a_resume_names_the_flag_that_keeps_dropout_off(workshop, tmp_path, out):
    tiny.make_model("gpt2", resid_pdrop=0.1).save_pretrained(tmp_path / "model")
    flags = {"model": tmp_path / "model", "no_dropout": True}
    unbroken = workshop.train(out, save_steps=5, **flags)
    flags["resume"] = as_released(shutil.copytree(out / "checkpoints" / "step-5", tmp_path / "old"))
    told = workshop.train(tmp_path / "a", **flags | {"no_dropout": False})
    assert any("warning" in line and "--no-dropout" in line for line in told.log.splitlines())
    kept = workshop.train(tmp_path / "b", **flags)
    assert "warning" not in kept.log and kept.column("loss") == unbroken.column("loss")[5:]


def test_an_old_checkpoint_is_consolidated_without_loss(workshop, tmp_path, out):
    run = workshop.train(out, max_steps=1, save_steps=1)
    product.run(
        "consolidate", as_released(out / "checkpoints" / "step-1", "bf16"), tmp_path / "whole"
    )
    torch.testing.assert_close(
        product.read_weights(tmp_path / "whole"), run.weights, rtol=0, atol=0
    )
