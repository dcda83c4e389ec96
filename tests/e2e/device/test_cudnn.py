"""Where samples have one length, a trial chooses between cuDNN's attention and flash."""

import json
import random
from dataclasses import replace

import gpus
import oracle
import product
import pytest
import tiny
from oracle import Recipe

pytestmark = gpus.needed

LENGTH = 24
RECIPE = Recipe(dtype="bf16")
CUDNN = f"attention uses cuDNN where all samples have {LENGTH} tokens, and otherwise the flash"
FLASH = "attention uses the flash kernel"


@pytest.fixture(scope="module")
def samples(harness):
    rng = random.Random(0)
    rows = [[rng.randrange(tiny.VOCABULARY) for _ in range(LENGTH)] for _ in harness.samples]
    return [{"input_ids": row, "labels": row} for row in rows]


@pytest.fixture
def train(harness, samples, tmp_path):
    data = product.write_jsonl(tmp_path / "data.jsonl", samples)

    def train(output, name="llama-64", ranks=1, **flags):
        options = {"data": data, **gpus.flags(ranks, capability=90), **flags}
        return harness.train(output, name, RECIPE, **options)

    return train


def with_cudnn(fault):
    return {"BROKEN_CUDNN": fault, "LD_PRELOAD": str(product.BIN / "libbroken_attention.so")}


def test_cudnn_trains_as_pytorch_does(harness, samples, train, out):
    run = train(out, ranks=2, attention="cudnn")
    assert CUDNN in run.log
    pytorch, exact = (
        oracle.train(oracle.load(harness.model("llama-64")), samples, replace(RECIPE, dtype=dtype))
        for dtype in ("bf16", "fp32")
    )
    oracle.assert_as_accurate(oracle.trajectory_of(run), pytorch, exact)


@pytest.mark.parametrize(("slow", "taken"), [("flash", CUDNN), ("cudnn", FLASH)])
def test_the_faster_is_taken_and_a_resume_keeps_it(train, out, slow, taken):
    assert taken in train(out, env=with_cudnn(f"slow {slow}"), max_steps=1, save_steps=1).log
    manifest = json.loads((out / "checkpoints/step-1/manifest.json").read_text())
    assert manifest.get("cudnn_attention", False) == (slow == "flash")
    other = "cudnn" if slow == "flash" else "flash"
    assert taken in train(out, env=with_cudnn(f"slow {other}"), max_steps=2, resume="auto").log


def test_the_flag_overrules_the_timing(train, out):
    assert FLASH in train(out, env=with_cudnn("slow flash"), max_steps=1, attention="flash").log


def test_cudnn_is_not_tried_at_a_length_where_its_backward_can_give_nan(train, tmp_path, out):
    data = product.write_jsonl(tmp_path / "64.jsonl", [{"input_ids": list(range(64))}] * 36)
    assert FLASH in train(out, data=data, env=with_cudnn("slow flash"), max_steps=1).log


def test_no_rank_takes_cudnn_if_it_is_wrong_on_one(train, out):
    log = train(out, ranks=2, env=with_cudnn("is wrong"), max_steps=1).log
    assert FLASH in log and "warning: attention cannot use cuDNN here: it gives wrong" in log


@pytest.mark.parametrize(
    ("attention", "machine", "cause"),
    [
        ("cudnn", gpus.flags(capability=90), "the samples differ in length"),
        ("flash", gpus.flags(capability=75), "cannot be had on this"),
        ("cudnn", {"device": "cpu"}, "is for GPUs"),
    ],
)
def test_a_kernel_that_cannot_be_had_is_refused(harness, out, attention, machine, cause):
    flags = harness.flags("llama-64", output=out, dtype="fp16", attention=attention, **machine)
    assert cause in product.refusal("train", **flags)
