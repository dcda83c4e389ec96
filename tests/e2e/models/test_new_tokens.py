"""--add-tokens and extended tokenizers, against transformers and PEFT."""

import json
import shutil

import letters
import matrix
import oracle
import product
import pytest
import tiny
import torch
import transformers

peft = pytest.importorskip("peft")

NEW = ["<tool>", "[A,B]"]
TEXTS = ["a<tool>bc[A,B]", "[A,B]<tool>d", "plain"]
RECIPE = oracle.Recipe(steps=3, batch=3)
OLD = 260  # the tokenizer's size

pytestmark = pytest.mark.gpu


def save(folder, name="llama", vocabulary=OLD):
    letters.save(folder)
    changes = {"vocab_size_per_layer_input": vocabulary} if name == "gemma4" else {}
    tiny.make_model(name, vocab_size=vocabulary, **changes).save_pretrained(folder)
    return folder


def extended(folder):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(NEW, special_tokens=True)
    return tokenizer


def grown(folder):
    model = oracle.load(folder)
    old = {name: p.detach().clone() for name, p in model.named_parameters()}
    model.resize_token_embeddings(max(model.config.vocab_size, OLD + len(NEW)), mean_resizing=False)
    for name, parameter in model.named_parameters():
        if len(old[name]) >= OLD and ("embed_tokens" in name or "wte" in name or "lm_head" in name):
            parameter.data[OLD : OLD + len(NEW)] = old[name].mean(0)
    return model


def samples_of(tokenizer):
    return [{"input_ids": tokenizer.encode(text + "<eos>")} for text in TEXTS]


@pytest.fixture
def data(tmp_path):
    return product.write_jsonl(tmp_path / "d.jsonl", [{"text": text} for text in TEXTS])


@pytest.mark.parametrize(
    ("name", "vocabulary", "beforehand"),
    [
        ("llama", OLD + 1, False),
        ("llama", 272, False),
        ("gptj", OLD, False),
        ("gemma2", OLD, True),
        ("gemma4", OLD, False),
    ],
)
def test_new_rows_start_at_the_mean(harness, data, tmp_path, out, name, vocabulary, beforehand):
    model = save(tmp_path / "model", name, vocabulary)
    tokenizer = extended(model)
    if beforehand:
        tokenizer.save_pretrained(model)
    flags = {"model": model, "data": data, "add_tokens": not beforehand and NEW, "save_steps": 2}
    harness.train(out, recipe=RECIPE, nproc=3, **flags | {"max_steps": 2})
    run = harness.train(out, recipe=RECIPE, resume="auto", **flags)
    expected = oracle.train(grown(model), samples_of(tokenizer), RECIPE)
    assert run.column("loss") == pytest.approx(expected.losses, rel=1e-4)
    assert run.column("grad_norm") == pytest.approx(expected.norms, rel=1e-4)
    assert oracle.load(out / "model").config.vocab_size == max(vocabulary, OLD + len(NEW))
    ours = transformers.PreTrainedTokenizerFast.from_pretrained(out / "model")
    assert samples_of(ours) == samples_of(tokenizer)
    assert ours.decode(ours.encode(TEXTS[0]), skip_special_tokens=True) == "abc"


@matrix.each_value(name=["llama", "gemma2"], vocabulary=[OLD, 272])
def test_new_rows_train_under_lora(harness, data, tmp_path, out, name, vocabulary):
    model = save(tmp_path / "model", name, vocabulary)
    flags = {
        "model": model,
        "data": data,
        "add_tokens": NEW,
        "lora_rank": 2,
        "save_steps": 2,
        "nproc": 3,
    }
    harness.train(out, recipe=RECIPE, **flags | {"max_steps": 2})
    run = harness.train(out, recipe=RECIPE, resume="auto", eval_data=data, **flags)
    samples = samples_of(extended(model))
    assert run.metrics[0]["loss"] == pytest.approx(
        oracle.mean_loss(grown(model), samples).item(), rel=1e-4
    )

    base = oracle.load(model)
    base.resize_token_embeddings(max(vocabulary, OLD + len(NEW)))
    product.run("consolidate", out / "adapter", tmp_path / "merged")
    merged = oracle.load(tmp_path / "merged")
    for loaded in (peft.PeftModel.from_pretrained(base, out / "adapter"), merged):
        assert oracle.mean_loss(loaded, samples).item() == pytest.approx(
            run.metrics[-1]["eval_loss"], rel=1e-4
        )
    for tables in (merged.get_input_embeddings(), merged.get_output_embeddings()):
        assert not torch.equal(tables.weight[OLD], tables.weight[OLD + 1])
    loss = product.run_json("eval", model=out / "adapter", data=data, dtype="fp32")["loss"]
    assert loss == pytest.approx(run.metrics[-1]["eval_loss"], rel=1e-5)


@pytest.mark.parametrize(
    "flags", [{"freeze": "embed_tokens"}, {"lora_rank": 2, "modules_to_save": "lm_head"}]
)
def test_rows_that_could_not_train_are_refused(data, tmp_path, out, flags):
    error = product.refusal(
        "train", model=save(tmp_path / "model"), data=data, add_tokens=NEW, output=out, **flags
    )
    assert "rows of model.embed_tokens would not train" in error


def test_a_published_tokenizers_unused_token_changes_nothing(data, tmp_path, out):
    model = shutil.copytree(save(tmp_path / "model"), tmp_path / "padded")
    transformers.PreTrainedTokenizerFast.from_pretrained(model, pad_token="<pad>").save_pretrained(
        model
    )
    product.train(out, model=model, data=data)
    assert json.loads((out / "model/config.json").read_text())["vocab_size"] == OLD
