"""Bad input exits 2 with one message that names the cause, and leaves nothing behind."""

import json
import shutil
import struct

import product
import pytest
import torch
from safetensors.torch import save_file

TENSOR = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def refused(harness, out):
    def check(*words, **flags):
        error = product.refusal("train", **harness.flags(**{"output": out, "nproc": 2, **flags}))
        assert all(word in error for word in words), error
        assert not out.exists()

    return check


@pytest.fixture
def model(harness, tmp_path):
    return shutil.copytree(harness.model(), tmp_path / "model")


def change_json(path, **changes):
    product.write_json(path, json.loads(path.read_text()) | changes)


def change_header(path, change):
    raw = path.read_bytes()
    (length,) = struct.unpack("<Q", raw[:8])
    header = json.loads(raw[8 : 8 + length])
    change(header)
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + raw[8 + length :])


def test_broken_json(refused, tmp_path):
    (tmp_path / "ds.json").write_text('{\n  "a": 1,\n  "stage": ${stage}\n}')
    refused("ds.json, line 3", "placeholder", config=tmp_path / "ds.json")


@pytest.mark.parametrize(
    ("total", "accumulation", "words"),
    [(20, 3, ["train_batch_size is 20", "24"]), (20, "auto", ["16 or 24"])],
)
def test_batch_sizes_that_do_not_multiply(refused, tmp_path, total, accumulation, words):
    config = {
        "train_batch_size": total,
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": accumulation,
    }
    refused(*words, config=product.write_json(tmp_path / "ds.json", config))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"lr": "fast"}, ["--lr", "fast"]),
        ({"nproc": 0}, ["--nproc"]),
        ({"max_step": 3}, ["--max-step", "did you mean --max-steps"]),
        ({"dtype": "int8"}, ["--dtype", "bf16"]),
        ({"set": ["zero_optimization.stage=4"]}, ["zero_optimization.stage", "at most 3"]),
        ({"set": ["amp.enabled=true"]}, ["amp", "does not implement"]),
        ({"data": None}, ["--data"]),
        ({"data": "absent.jsonl"}, ["absent.jsonl"]),
        ({"model": "./absent"}, ["./absent", "not a folder"]),
    ],
)
def test_bad_flags(refused, flags, words):
    refused(*words, **flags)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "mamba"}, ["mamba", "llama"]),
        ({"rope_parameters": {"rope_type": "dynamic"}}, ["rope_type", "dynamic"]),
        ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ({"model_type": "mistral", "layer_types": ["chunked_attention"] * 3}, ["layer_types"]),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, ["bidirectional"]),
        ({"hidden_act": "mish"}, ["hidden_act", "mish"]),
        ({"quantization_config": {"bits": 4}}, ["quantization_config"]),
        ({"num_key_value_heads": 2}, ["num_key_value_heads"]),
        ({"intermediate_size": 78}, ["gate_proj.weight", "[77, 54]", "[78, 54]"]),
    ],
)
def test_bad_model_config(refused, model, changes, words):
    change_json(model / "config.json", **changes)
    refused(*words, model=model)


def test_missing_tensor(refused, model):
    weights = {name: t.clone() for name, t in product.read_weights(model).items() if name != TENSOR}
    save_file(weights, model / "model.safetensors")
    refused(TENSOR, "missing", model=model)


def test_wrongly_shaped_tensor(refused, model):
    change_header(model / "model.safetensors", lambda header: header[TENSOR]["shape"].reverse())
    refused(TENSOR, "[54, 77]", model=model)


@pytest.mark.parametrize("kept", [0, 5, 100, -100])
def test_truncated_file(refused, model, kept):
    file = model / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    refused("model.safetensors", "truncated", model=model)


@pytest.mark.parametrize("start", [-8, 0, 10**9, 2**63])
def test_offsets_outside_the_file_or_on_another_tensor(refused, model, start):
    offsets = {"data_offsets": [start, start + 77 * 54 * 4]}
    change_header(model / "model.safetensors", lambda header: header[TENSOR].update(offsets))
    refused("offsets", model=model)


@pytest.mark.parametrize("absolute", [False, True])
def test_index_that_points_outside_its_folder(refused, model, tmp_path, absolute):
    names = list(product.read_weights(model))
    outside = (model / "model.safetensors").rename(tmp_path / "outside.safetensors")
    target = str(outside) if absolute else "../outside.safetensors"
    index = {"weight_map": dict.fromkeys(names, target)}
    product.write_json(model / "model.safetensors.index.json", index)
    refused("outside the model's folder", model=model)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"input_ids": [1, 131]}', ["line 2", "131", "vocabulary"]),
        ('{"input_ids": [1, -1]}', ["line 2", "-1"]),
        ('{"input_ids": [1, 2], "labels": [1, 4294967297]}', ["line 2", "4294967297"]),
        ('{"input_ids": [1, 2], "labels": [1]}', ["line 2", "equally long"]),
        ('{"input_ids": [1, 2.5]}', ["line 2", "2.5"]),
        ('{"body": "hello"}', ["line 2", '"text"']),
        ('{"text": "hello"', ["line 2", "JSON"]),
        ('{"text": "caf\udce9"}', ["line 2", "UTF-8"]),
        ('{"input_ids": [1, 2], "labels": [1, -100]}', ["no token to predict"]),
    ],
)
def test_bad_data(refused, tmp_path, line, words):
    (tmp_path / "data.jsonl").write_text('{"input_ids": [7]}\n' + line, errors="surrogateescape")
    refused("data.jsonl", *words, data=tmp_path / "data.jsonl")


def test_a_sequence_length_beyond_learned_positions(harness, refused):
    refused("--seq-len", "64 positions", model=harness.model("gpt2"), seq_len=65)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_earlier_run_is_replaced_only_when_asked(harness, out):
    first = product.train(out, **harness.flags(max_steps=2))
    weights, before = first.weights, contents(out)
    for flags in ({}, {"resume": "auto"}):
        error = product.refusal("train", **harness.flags(output=out, nproc=2, **flags))
        assert "--overwrite" in error
    product.refusal("train", **harness.flags(output=out, overwrite=True, lr="fast"))
    assert contents(out) == before

    second = product.train(out, **harness.flags(max_steps=1, no_shuffle=True, overwrite=True))
    assert second.column("step") == [1]
    assert not torch.equal(second.weights[TENSOR], weights[TENSOR])


def test_a_model_folder_is_never_taken_for_the_output(harness, model):
    before = contents(model)
    error = product.refusal("train", model=model, data=harness.data, output=model, overwrite=True)
    assert "config.json" in error
    assert contents(model) == before


def test_a_resume_with_nothing_to_resume_says_so(out):
    error = product.refusal("train", output=out, resume="auto", max_steps=2)
    assert f"{out} has no checkpoint to resume from" in error and not out.exists()


def test_a_tracker_is_checked_before_the_model_is_looked_for(refused, tmp_path):
    refused("--report-to", model=tmp_path / "no-such-model", report_to="neptune")


def test_an_unknown_optimizer_draws_no_warning_about_its_parameters(harness, tmp_path):
    optimizer = {"type": "OneBitAdam", "params": {"freeze_step": 400}}
    config = product.write_json(tmp_path / "ds.json", {"optimizer": optimizer})
    done = product.run("plan", status=2, model=harness.model(), config=config)
    assert "OneBitAdam" in done.stderr and "freeze_step" not in done.stderr
