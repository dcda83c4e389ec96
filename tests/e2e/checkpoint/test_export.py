"""The exported model is the one that was trained."""

import json
import shutil

import gpus
import letters
import oracle
import product
import pytest
import tiny
import torch
import transformers
from matrix import each_value
from models.test_lora import peft, peft_trajectory
from product import TP, offloaded
from safetensors.torch import save_file

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def score(folder, samples):
    """The loss in fp32, of the weights as transformers loads them by default."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).float()
    return oracle.mean_loss(model, samples).item()


@pytest.mark.parametrize(
    ("dtype", "rate", "flags", "stored"),
    [
        ("fp32", 1e-5, {}, torch.float32),
        ("fp32", 1e-5, {"freeze": "embed"}, torch.float32),
        ("fp16", 1e-4, {}, torch.float16),
        ("bf16", 1e-3, {}, torch.bfloat16),
        ("fp32", 1e-5, {"lora_rank": 8}, torch.float32),
        ("fp32", 3e-4, {"lora_rank": 8}, torch.bfloat16),
        ("bf16", 1e-2, {"lora_rank": 8}, torch.bfloat16),
    ],
)
def test_the_fall_in_loss_is_kept_in_the_smallest_type(
    harness, tmp_path, out, dtype, rate, flags, stored
):
    tiny.make_model("llama").bfloat16().save_pretrained(tmp_path / "base")
    options = {"model": tmp_path / "base", "data": harness.data, "eval_data": harness.data}
    options |= {"dtype": dtype, "lr": rate, "micro_batch": 74, "max_steps": 6, "save_steps": 6}
    run = product.train(out, {"fp16": {"loss_scale": 256}}, **options, **flags)
    start, end = run.column("loss")[0], run.metrics[-1]["eval_loss"]
    product.run("consolidate", out, tmp_path / "whole")
    for folder in (tmp_path / "whole", *out.glob("model")):
        assert start - score(folder, harness.samples) > 0.95 * (start - end) > 0
        weights = product.read_weights(folder)
        assert weights["model.layers.0.mlp.up_proj.weight"].dtype == stored
        assert weights["model.embed_tokens.weight"].dtype == (torch.bfloat16 if flags else stored)


def extras_adapter(harness, folder, name, **extras):
    torch.manual_seed(0)
    settings = {"r": 3, "lora_alpha": 2, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    config = peft.LoraConfig(target_modules="all-linear", **settings, **extras)
    model = peft.get_peft_model(oracle.load(harness.model(name)), config)
    with torch.no_grad():
        for tensor, parameter in model.named_parameters():
            if parameter.requires_grad and "lora_" not in tensor:
                parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def as_saved(trajectory):
    for tensors in (trajectory.start, trajectory.weights):
        for name in list(tensors):
            tensors[name.replace(".modules_to_save", "")] = tensors.pop(name)
    return trajectory


# Token 5 is the padding of the untied model.
EXTRAS = {
    "tied rows": ("llama", {"trainable_token_indices": [130, 2, 70]}),
    "untied rows": (
        "llama-untied-biased",
        {"trainable_token_indices": {"embed_tokens": [5, 9], "lm_head": [100, 9, 3]}},
    ),
    "rows of a biased head": ("gptj", {"trainable_token_indices": {"lm_head": [7]}}),
    "rows of a tied head alone": ("llama", {"trainable_token_indices": {"lm_head": [7, 2]}}),
    "a tied head": ("llama", {"modules_to_save": ["lm_head", "classifier"]}),
    "both ends and norms": ("gpt2", {"modules_to_save": ["wte", "lm_head", "ln_1"]}),
    "a renamed head and a projection": ("gpt-neox", {"modules_to_save": ["lm_head", "dense"]}),
}


@pytest.mark.gpu
@each_value(kind=list(EXTRAS), grid=["1x1", "1x3", "2x2"], offload=["none", "cpu"])
def test_saved_modules_and_token_rows_train_and_merge_as_in_peft(
    harness, tmp_path, out, kind, grid, offload
):
    name, extras = EXTRAS[kind]
    adapter = extras_adapter(harness, tmp_path / "adapter", name, **extras)
    expected = as_saved(peft_trajectory(harness, harness.model(name), adapter))
    tp, dp = map(int, grid.split("x"))
    flags = {
        "adapter": adapter,
        "nproc": tp * dp,
        "settings": {TP: tp} | offloaded(offload, offload),
    }
    harness.train(out, name, max_steps=4, save_steps=4, **flags)
    run = harness.train(out, name, resume="auto", save_steps=10, **flags)
    oracle.assert_matches(oracle.trajectory_of(run), expected)

    ids = torch.arange(2, tiny.VOCABULARY).view(3, -1)
    logits = peft.PeftModel.from_pretrained(oracle.load(harness.model(name)), out / "adapter")(
        ids
    ).logits
    for source in (out / "adapter", out / "checkpoints" / "step-10"):
        product.run("consolidate", source, tmp_path / "merged", overwrite=True)
        torch.testing.assert_close(
            oracle.load(tmp_path / "merged")(ids).logits, logits, rtol=0, atol=1e-4
        )


FRESH = {
    "head and norms": {"modules_to_save": "lm_head,norm"},
    "rows and a projection": {"trainable_tokens": [70, 3], "modules_to_save": "up_proj"},
    "rows on the last rank": {"trainable_tokens": [129, 130]},  # as a chat's added tokens are
}


@each_value(kind=list(FRESH), device=["cpu", "gpus"])
def test_fresh_saved_modules_and_token_rows_start_as_the_base(harness, tmp_path, out, device, kind):
    flags = FRESH[kind] | {"lora_rank": 2, "settings": {TP: 2}, "nproc": 2}
    flags |= gpus.flags(2) if device == "gpus" else {}
    start = harness.train(tmp_path / "start", max_steps=0, **flags)
    expected = as_saved(peft_trajectory(harness, harness.model(), start.output / "adapter"))
    assert expected.losses[0] == pytest.approx(
        harness.reference("llama", oracle.Recipe()).losses[0]
    )
    oracle.assert_matches(oracle.trajectory_of(harness.train(out, **flags)), expected)


@pytest.fixture
def base(tmp_path):
    """A base model that has never seen <go> or <end>, so their embedding rows are equal."""
    folder = letters.save(tmp_path / "base")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(folder)
    )
    with torch.no_grad():
        model.model.embed_tokens.weight[258:] = 0.01
    model.save_pretrained(folder)
    return folder


CHAT = [{"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "Low."}]


def train_on_chats(base, out, **flags):
    data = product.write_jsonl(base.parent / "chats.jsonl", [{"messages": CHAT}])
    options = {"model": base, "data": data, "lora_rank": 8, "lr": 1e-2, "max_steps": 60}
    return product.train(out, dtype="fp32", **options | flags)


def chance_to_end(model, folder):
    ids = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT)["input_ids"]
    return model(torch.tensor([ids[:-1]])).logits[0, -1].softmax(0)[ids[-1]].item()


def test_lora_on_a_base_model_learns_to_end_its_turn(base, tmp_path, out):
    train_on_chats(base, out, max_steps=20, save_steps=20)
    train_on_chats(base, out, resume="auto")
    adapter = out / "adapter"
    assert peft.PeftConfig.from_pretrained(adapter).trainable_token_indices == [258, 259]
    assert chance_to_end(peft.PeftModel.from_pretrained(oracle.load(base), adapter), adapter) > 0.9
    product.run("consolidate", adapter, tmp_path / "merged")
    assert chance_to_end(oracle.load(tmp_path / "merged"), tmp_path / "merged") > 0.9


def test_rows_on_a_base_that_only_says_it_is_tied_score_the_same_in_peft(base, tmp_path, out):
    model = oracle.load(base)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) / 10)
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    config = json.loads((base / "config.json").read_text())
    product.write_json(base / "config.json", config | {"tie_word_embeddings": True})
    run = train_on_chats(base, out, max_steps=6, eval_data=tmp_path / "chats.jsonl")
    assert any("token_adapter" in name for name in run.weights)
    samples = product.run_json("data", tmp_path / "chats.jsonl", model=out / "adapter")["examples"]
    adapted = peft.PeftModel.from_pretrained(oracle.load(base), out / "adapter")
    assert oracle.mean_loss(adapted, samples).item() == pytest.approx(
        run.metrics[-1]["eval_loss"], rel=1e-4
    )


def test_rows_do_not_train_where_the_model_or_the_run_has_no_use_for_them(base, tmp_path, out):
    def has_rows(run):
        return any("token_adapter" in name for name in run.weights)

    assert not has_rows(
        train_on_chats(base, out, trainable_tokens="none", max_steps=1, save_steps=1)
    )
    assert not has_rows(train_on_chats(base, out, resume="auto", max_steps=2))
    product.write_json(base / "generation_config.json", {"eos_token_id": [257, 259]})
    assert not has_rows(train_on_chats(base, tmp_path / "tuned", max_steps=1))


@pytest.mark.parametrize("source", ["adapter", "checkpoints/step-60"])
def test_an_adapter_keeps_its_template_and_its_stop_token(base, tmp_path, out, source):
    template = letters.template("[{{ m.content }}]")
    (tmp_path / "own.jinja").write_text(template)
    chats = tmp_path / "chats.jsonl"
    flags = {"chat_template": tmp_path / "own.jinja", "eval_data": chats, "save_steps": 60}
    reported = train_on_chats(base, out, **flags).metrics[-1]["eval_loss"]
    product.run("consolidate", out / source, tmp_path / "merged")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == template
    assert 259 in transformers.GenerationConfig.from_pretrained(tmp_path / "merged").eos_token_id
    shown = letters.marked(letters.preview(out / source, chats))
    assert shown == ["<go>user:[Tide?]<end><go>assistant:⟦[Low.]<end>⟧"]
    scored = product.run_json("eval", model=out / source, data=chats, dtype="fp32")
    assert scored["loss"] == pytest.approx(reported, rel=1e-5)


def test_an_adapters_tokenizer_hides_the_files_that_would_override_it(base, tmp_path, out):
    train_on_chats(base, out, max_steps=1)
    adapter = shutil.copytree(out / "adapter", tmp_path / "theirs")
    for name in ("generation_config.json", "chat_template.jinja"):
        (adapter / name).unlink()
    template = letters.template("({{ m.content }})")
    settings = json.loads((adapter / "tokenizer_config.json").read_text())
    settings |= {"eos_token": "<end>", "chat_template": template}
    product.write_json(adapter / "tokenizer_config.json", settings)
    product.write_json(base / "special_tokens_map.json", {"eos_token": "<eos>"})
    product.run("consolidate", adapter, tmp_path / "merged")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert (tokenizer.eos_token, tokenizer.chat_template) == ("<end>", template)
    assert 259 in transformers.GenerationConfig.from_pretrained(tmp_path / "merged").eos_token_id
