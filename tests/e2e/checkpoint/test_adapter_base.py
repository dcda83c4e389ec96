"""An adapter remembers the weights that it was trained on, and `consolidate` a run's best step."""

import json
import shutil

import oracle
import product
import pytest
import tiny
import torch
from models.test_lora import with_adapter, without_compilation  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_an_adapter_is_not_put_on_a_base_that_has_changed(harness, tmp_path, out):
    base = shutil.copytree(harness.model(), tmp_path / "base")
    harness.train(out, model=base, lora_rank=2, max_steps=1)
    adapter, merged = out / "adapter", tmp_path / "merged"
    tiny.make_model("llama", seed=1).save_pretrained(base)
    other = shutil.copytree(base, tmp_path / "other")
    evaluation = {"data": harness.data, "micro_batch": 74}

    assert "other weights" in product.refusal("consolidate", adapter, merged)
    assert "other weights" in product.refusal("consolidate", adapter, merged, model=other)
    assert "other weights" in product.refusal("eval", model=adapter, **evaluation)
    assert "other weights" in product.refusal("eval", model=base, adapter=adapter, **evaluation)
    assert "other weights" in product.run("eval", model=other, adapter=adapter, **evaluation).stderr
    product.run("consolidate", adapter, merged, model=harness.model())
    assert not (merged / "adapter_base.json").exists()

    product.write_json(adapter / "adapter_base.json", {})
    product.run("consolidate", adapter, merged, overwrite=True)


def test_layers_that_were_frozen_in_4_bits_are_exported_as_the_run_scored_them(
    harness, tmp_path, out
):
    flags = {"freeze": r"layers\.[01]\.", "quantize_base": "nf4", "eval_data": harness.data}
    scored = harness.train(out, max_steps=2, save_steps=2, nproc=2, **flags).metrics[-1][
        "eval_loss"
    ]
    product.run("consolidate", out, tmp_path / "consolidated")
    for folder in (out / "model", tmp_path / "consolidated"):
        loss = oracle.mean_loss(oracle.load(folder), harness.samples).item()
        assert loss == pytest.approx(scored, rel=1e-5)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_an_adapter_of_a_4_bit_base_is_used_on_one(harness, tmp_path, out, name):
    flags = {"lora_rank": 2, "quantize_base": "nf4", "max_steps": 2, "save_steps": 2}
    harness.train(out, name, **flags)
    adapter = out / "adapter"
    plain, in_nf4 = (
        oracle.mean_loss(
            with_adapter(harness.model(name), adapter, quantized), harness.samples
        ).item()
        for quantized in (False, True)
    )
    assert plain != pytest.approx(in_nf4, rel=2e-5)

    def score(model, **more):
        return product.run_json("eval", model=model, data=harness.data, micro_batch=74, **more)[
            "loss"
        ]

    product.run("consolidate", out, tmp_path / "alone", adapter_only=True)
    for source in (adapter, out / "checkpoints/step-2", tmp_path / "alone"):
        assert score(source) == pytest.approx(in_nf4, rel=1e-5)
    assert score(adapter, quantize_base="none") == pytest.approx(plain, rel=1e-5)
    product.run("consolidate", adapter, tmp_path / "merged")
    merged = oracle.mean_loss(oracle.load(tmp_path / "merged"), harness.samples).item()
    assert merged == pytest.approx(in_nf4, rel=1e-5)

    harness.train(tmp_path / "more", name, model=adapter, max_steps=0)
    record = json.loads((tmp_path / "more/adapter/adapter_base.json").read_text())
    assert record["quantization"] == "nf4"


def test_consolidate_takes_the_best_step_of_a_run_that_keeps_it(harness, tmp_path, out):
    held_out = product.write_jsonl(tmp_path / "held-out.jsonl", harness.samples[54:])
    data = product.write_jsonl(tmp_path / "data.jsonl", harness.samples[:8])
    flags = {"data": data, "eval_data": held_out, "keep_best": True, "eval_steps": 2}
    run = harness.train(out, recipe=oracle.Recipe(lr=3e-2), **flags)
    best = run.metrics[-1]["best_step"]
    assert best < 10
    assert f"step {best} " in product.run("consolidate", out, tmp_path / "best").stderr
    torch.testing.assert_close(product.read_weights(tmp_path / "best"), run.weights, rtol=0, atol=0)

    product.run("consolidate", out / "checkpoints/step-10", tmp_path / "last")
    last = product.read_weights(tmp_path / "last")
    assert not any(torch.equal(last[name], weight) for name, weight in run.weights.items())
    shutil.rmtree(out / f"checkpoints/step-{best}")
    assert "step-10" in product.refusal("consolidate", out, tmp_path / "lost")
