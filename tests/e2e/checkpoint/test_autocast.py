"""DeepSpeed's torch_autocast section names the precision."""

import json

import product
import pytest
from checkpoint.test_precision import precision_in


@pytest.mark.parametrize(
    ("section", "flags", "expected"),
    [
        ({"enabled": True, "dtype": "bfloat16", "lower_precision_safe_modules": []}, {}, "bf16"),
        ({"enabled": True, "dtype": "torch.float16"}, {}, "fp16"),
        ({"enabled": True}, {"device": "cpu"}, "bf16"),
        ({"enabled": False, "dtype": "bfloat16"}, {}, "fp32"),
        ({"enabled": True, "dtype": "bfloat16"}, {"dtype": "fp32"}, "fp32"),
    ],
)
def test_the_section_sets_the_precision(harness, out, section, flags, expected):
    config = {"torch_autocast": section, "bf16": {"enabled": False}}
    run = product.train(out, config, **harness.flags(max_steps=0, **flags))
    assert precision_in(run.log) == expected
    assert json.loads((out / "config.json").read_text())["bf16"]["enabled"] == (expected == "bf16")


def test_two_precisions_are_refused(harness, tmp_path, out):
    config = {"torch_autocast": {"enabled": True, "dtype": "float16"}, "bf16": {"enabled": True}}
    file = product.write_json(tmp_path / "config.json", config)
    assert "torch_autocast" in product.refusal("train", **harness.flags(output=out, config=file))
