"""Nothing beside an export's weights is stale or missing."""

import json

import letters
import oracle
import product
import pytest
import transformers
from models.test_lora import peft

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CHAT = [{"role": "user", "content": "Port?"}, {"role": "assistant", "content": "Cork"}]
MEMORISE = {"max_steps": 60, "lr": 1e-2}


def change(file, **settings):
    product.write_json(file, json.loads(file.read_text()) | settings)


def train_on(record, base, out, **flags):
    data = product.write_jsonl(out.with_name("data.jsonl"), [record])
    return product.train(out, model=base, data=data, **{"max_steps": 1} | flags)


@pytest.fixture
def base(tmp_path):
    return letters.save(tmp_path / "base", weights=True)


def test_the_model_stops_at_the_token_that_its_samples_end_with(base, out):
    change(base / "tokenizer_config.json", eos_token="<end>")
    train_on({"prompt": "Port?", "completion": " Cork"}, base, out, **MEMORISE)
    assert transformers.GenerationConfig.from_pretrained(out / "model").eos_token_id == [259, 257]
    assert product.run_json("generate", model=out / "model", prompt="Port?")["text"] == " Cork"


def test_an_end_of_turn_of_several_tokens_is_no_part_of_the_answer(base, out):
    train_on({"messages": CHAT}, base, out, chat_template="chatml", **MEMORISE)
    flags = {"model": out / "model", "chat": True, "prompt": "Port?"}
    answer = product.run_json("generate", **flags)
    assert (answer["text"], answer["ended"]) == ("Cork", True)
    assert "<" not in product.run("generate", **flags).stdout
    assert product.run_json("generate", max_new_tokens=6, **flags)["text"] == "Cork<|"


def test_a_new_generation_config_has_the_start_and_the_padding(base, out):
    (base / "generation_config.json").unlink()
    change(base / "config.json", bos_token_id=256, pad_token_id=258)
    train_on({"messages": CHAT}, base, out)
    settings = transformers.GenerationConfig.from_pretrained(out / "model")
    assert (settings.bos_token_id, settings.pad_token_id) == (256, 258)


@pytest.mark.parametrize("flags", [{}, {"lora_rank": 2}])
@pytest.mark.parametrize("tokens", [None, "<tide>"])
def test_tekken_goes_only_where_it_lacks_tokens(base, tmp_path, out, flags, tokens):
    (base / "tekken.json").write_text("{}")
    train_on({"text": "Low <tide>"}, base, out, add_tokens=tokens, **flags)
    if flags:
        product.run("consolidate", out / "adapter", out / "model")
    assert (out / "model/tekken.json").exists() == (tokens is None)


def test_the_models_own_code_comes_along(base, out):
    change(base / "config.json", auto_map={"AutoConfig": "configuration_tide.TideConfig"})
    (base / "configuration_tide.py").write_text(
        "from .parts import Base\n\nclass TideConfig(Base):\n    pass\n"
    )
    (base / "parts.py").write_text("from transformers import LlamaConfig as Base\n")
    (base / "unrelated.py").write_text("")
    for overwrite in (False, True):
        train_on({"text": "Low"}, base, out, overwrite=overwrite)
    assert {file.name for file in out.glob("model/*.py")} == {"configuration_tide.py", "parts.py"}
    config = transformers.AutoConfig.from_pretrained(out / "model", trust_remote_code=True)
    assert type(config).__name__ == "TideConfig"


def test_a_multimodal_checkpoints_language_model_is_untied_too(harness, out):
    harness.train(out, "multimodal-gemma3", lora_rank=2, modules_to_save="lm_head", max_steps=1)
    product.run("consolidate", out / "adapter", out / "merged")
    config = transformers.AutoConfig.from_pretrained(out / "merged")
    assert not config.tie_word_embeddings and not config.text_config.tie_word_embeddings


def test_a_context_that_training_extended_is_stated(harness, tmp_path, out):
    data = product.write_jsonl(tmp_path / "long.jsonl", [{"input_ids": list(range(100))}])
    flags = harness.flags(data=data, seq_len=4096)
    assert "max_position_embeddings" in product.train(tmp_path / "lora", lora_rank=2, **flags).log
    product.train(out, **flags)
    assert transformers.AutoConfig.from_pretrained(out / "model").max_position_embeddings == 100


@pytest.mark.parametrize(
    "name", ["mixtral", "qwen3-moe", "qwen3.5-moe", "gpt-oss", "nemotron-h-moe", "minimax-m2"]
)
def test_from_scratch_has_the_names_of_save_pretrained(harness, out, name):
    run = harness.train(out, name, from_scratch=True, max_steps=0)
    ours, theirs = run.weights, product.read_weights(harness.model(name))
    assert {n: t.shape for n, t in ours.items()} == {n: t.shape for n, t in theirs.items()}


def test_a_multimodal_checkpoints_adapter_loads_by_pefts_auto_class(harness, out):
    flags = {"lora_rank": 2, "modules_to_save": "norm", "eval_data": harness.data}
    run = harness.train(out, "multimodal-qwen3.5", oracle.BRIEF, **flags)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter").eval()
    assert oracle.mean_loss(model, harness.samples).item() == pytest.approx(
        run.metrics[-1]["eval_loss"], rel=1e-4
    )
