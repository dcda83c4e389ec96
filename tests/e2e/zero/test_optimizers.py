"""Lion against lion-pytorch, and SGD against PyTorch's."""

from dataclasses import replace

import oracle
import product
import pytest
from matrix import each_value
from oracle import Recipe

RECIPES = {
    "lion": Recipe(optimizer="Lion", lr=3e-4, settings=(("betas", (0.8, 0.95)),)),
    "sgd": Recipe(optimizer="SGD", lr=0.3),
    "dampened": Recipe(optimizer="SGD", lr=0.3, settings=(("momentum", 0.9), ("dampening", 0.3))),
    "nesterov": Recipe(optimizer="SGD", lr=0.1, settings=(("momentum", 0.9), ("nesterov", True))),
}


@each_value(name=list(RECIPES), offload=["none", "cpu", "nvme"], stage=[1, 3])
def test_a_run_that_is_resumed_on_other_ranks(harness, out, name, offload, stage):
    options = {
        "stage": stage,
        "settings": product.offloaded(offload),
        "resume": "auto",
        "save_steps": 4,
    }
    harness.train(out, recipe=replace(RECIPES[name], steps=4), nproc=2, **options)
    harness.check(out, recipe=RECIPES[name], nproc=3, **options)


def test_only_the_moments_that_it_has_take_memory(harness):
    def optimizer_bytes(kind):
        flags = {"model": harness.model(), "dtype": "fp32", "set": [f"optimizer.type={kind}"]}
        return product.run_json("plan", device="cpu", **flags)["rank"]["device"]["optimizer"]

    assert optimizer_bytes("Adam") == 2 * optimizer_bytes("Lion") > optimizer_bytes("SGD") == 0


def test_another_optimizers_state_is_refused(harness, out):
    harness.train(out, recipe=oracle.Recipe(steps=1), save_steps=1)
    flags = harness.flags(output=out, resume="auto", no_shuffle=True, set=["optimizer.type=Lion"])
    assert "state of Adam, and this run uses Lion" in product.refusal("train", **flags)


@pytest.mark.parametrize(("kind", "key"), [("Lion", "eps"), ("AdamW", "momentum")])
def test_another_optimizers_parameter_is_refused(harness, out, kind, key):
    settings = [f"optimizer.type={kind}", f"optimizer.params.{key}=0.5"]
    assert key in product.refusal("train", **harness.flags(output=out, set=settings))
