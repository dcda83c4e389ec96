"""Which precision a command takes, and what is kept where weights are rounded to 16 bits."""

import json

import gpus
import oracle
import product
import pytest
import tiny
import torch
from product import TP, offloaded


def save_base(folder, dtype):
    tiny.make_model("llama").to(oracle.DTYPES[dtype]).save_pretrained(folder)
    return folder


def precision_in(log):
    """The last word of the line that announces a run."""
    (line,) = (line for line in log.splitlines() if "ZeRO stage" in line)
    return line.split(";")[0].split()[-1]


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_the_export_is_the_model_that_the_run_scored(harness, tmp_path, out, dtype):
    base = save_base(tmp_path / "base", dtype)
    flags = {"data": harness.data, "micro_batch": 74, "dtype": dtype}
    options = {
        "model": base,
        "eval_data": harness.data,
        "lr": 1e-5,
        "max_steps": 3,
        "save_steps": 3,
    }
    run = product.train(out, {"fp16": {"loss_scale": 256}}, **options, **flags)
    end = run.metrics[-1]["eval_loss"]
    assert end < run.metrics[0]["initial_eval_loss"]
    for model in (out / "model", out / "checkpoints/step-3"):
        assert product.run_json("eval", model=model, **flags)["loss"] == pytest.approx(
            end, rel=1e-7
        )
    product.run("consolidate", out, tmp_path / "whole")
    torch.testing.assert_close(
        product.read_weights(tmp_path / "whole"), run.weights, rtol=0, atol=0
    )

    product.run("consolidate", out, tmp_path / "exact", dtype="fp32")
    start, exact = product.read_weights(base), product.read_weights(tmp_path / "exact")
    moved = {name: exact[name] - start[name] for name in start}
    kept = sum(((run.weights[n].float() - start[n]) * moved[n]).sum() for n in moved)
    assert kept / sum(m.square().sum() for m in moved.values()) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({TP: 2}, {"nproc": 4}),
        (offloaded("nvme", "cpu"), {"nproc": 3, "no_fused_kernels": True}),
        pytest.param({TP: 2}, gpus.flags(2), marks=gpus.needed),
    ],
)
def test_every_layout_rounds_as_the_export_does(harness, tmp_path, out, settings, flags):
    """With a learning rate of 0, forward sees only how each rank rounds its fp32 shard."""
    options = {"recipe": oracle.Recipe(dtype="bf16", lr=0, steps=2), "settings": settings, **flags}
    run = harness.train(out, export_dtype="bf16", **options)
    alone = harness.train(tmp_path / "alone", max_steps=0, export_dtype="bf16")
    torch.testing.assert_close(run.weights, alone.weights, rtol=0, atol=0)
    again = harness.train(tmp_path / "again", model=out / "model", **options)
    assert again.column("loss") == run.column("loss")


@gpus.needed
@pytest.mark.parametrize(
    ("stored", "capability", "expected"),
    [("bf16", 80, "bf16"), ("fp16", 80, "fp16"), ("fp32", 80, "fp32"), ("bf16", 75, "fp16")],
)
def test_the_default_on_a_gpu_is_no_coarser_than_the_model(
    harness, tmp_path, out, stored, capability, expected
):
    flags = {"model": save_base(tmp_path / "base", stored), "data": harness.data}
    flags |= {"micro_batch": 74, **gpus.flags(capability=capability)}
    assert precision_in(product.run("eval", **flags).stderr) == expected
    assert precision_in(product.train(out, max_steps=0, **flags).log) == expected


@pytest.mark.parametrize("stored", ["bf16", "fp16", "fp32"])
def test_plan_follows_the_model_too(tmp_path, stored):
    flags = {"model": save_base(tmp_path / "base", stored), "gpu_memory": "24GiB"}
    assert precision_in(product.run_json("plan", **flags)["run"]) == stored
    assert precision_in(product.run_json("plan", from_scratch=True, **flags)["run"]) == "bf16"


def test_a_config_that_understates_the_weights_does_not_round_the_export(harness, tmp_path, out):
    base = save_base(tmp_path / "base", "fp32")
    config = json.loads((base / "config.json").read_text())
    product.write_json(base / "config.json", config | {"dtype": "bfloat16"})
    product.train(out, model=base, data=harness.data, dtype="bf16", max_steps=0)
    assert json.loads((out / "model/config.json").read_text())["dtype"] == "float32"


@pytest.mark.full
@gpus.needed
def test_pythia_scores_as_in_transformers(tmp_path):
    name = "EleutherAI/pythia-70m"
    data = product.ROOT / "examples/demo/held-out.jsonl"
    samples = product.run_json("data", data, model=name, samples=100)["examples"]
    ours = product.run_json("eval", model=name, data=data, **gpus.flags())["loss"]
    assert ours == pytest.approx(oracle.mean_loss(oracle.load(name), samples).item(), rel=0.02)


@pytest.mark.parametrize("cause", ["overflow", "no targets"])
def test_a_run_whose_every_step_was_skipped_fails(harness, out, cause):
    flags = harness.flags(output=out, max_steps=2, save_steps=2, resume="auto", no_shuffle=True)
    if cause == "overflow":
        flags |= {"dtype": "fp16", "set": "fp16.initial_scale_power=40"}
    else:
        flags["data"] = product.write_jsonl(out.with_name("d.jsonl"), harness.samples[36:])
    for _ in ("the run", "its resume"):
        assert "every step was skipped" in product.refusal("train", status=1, **flags)
        assert not (out / "model").exists()
