"""`chat` and `generate --chat`, against transformers."""

import subprocess
import time

import letters
import oracle
import product
import pytest
import transformers

SYSTEM = {"role": "system", "content": "Be brief"}
TALK = [("Hi", "Hello"), ("Größe?", "Zwölf")]


def messages(turns):
    pairs = (
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in turns
    )
    return [SYSTEM, *(message for pair in pairs for message in pair)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model whose answer to the second question depends on whether the first was asked."""
    folder = tmp_path_factory.mktemp("talker")
    chats = [{"messages": messages(TALK)}, {"messages": messages([(TALK[1][0], "What?")])}]
    data = product.write_jsonl(folder / "d.jsonl", chats)
    base = letters.save(folder / "base", weights=True)
    product.train(
        folder / "out", model=base, data=data, max_steps=60, micro_batch=2, lr=5e-3, dtype="fp32"
    )
    (folder / "out/model/generation_config.json").unlink()  # the template alone ends a turn
    return folder / "out/model"


def test_one_prompt(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompt = tokenizer.apply_chat_template(
        messages(TALK[:1])[:-1], add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    expected = oracle.load(model).generate(
        prompt, max_new_tokens=20, eos_token_id=tokenizer.convert_tokens_to_ids("<end>")
    )
    result = product.run_json(
        "generate", model=model, chat=True, prompt="Hi", system=SYSTEM["content"], dtype="fp32"
    )
    assert result["prompt_token_ids"] + result["token_ids"] == expected[0].tolist()
    assert (result["text"], result["ended"]) == ("Hello", True)


@pytest.mark.gpu
def test_a_chat_keeps_its_history_and_waits_for_its_user(model):
    line = product.command_line(
        "chat", model=model, system=SYSTEM["content"], nproc=2, timeout="3s"
    )
    with subprocess.Popen(
        line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
    ) as chat:
        for (question, answer), pause in zip(TALK, (0, 5), strict=True):
            time.sleep(pause)
            chat.stdin.write(f"\n{question}\r\n")
            assert chat.stdout.readline() == answer + "\n"
        chat.stdin.close()
        assert chat.wait(product.TIMEOUT_S) == 0


def test_an_answer_that_is_cut_short_is_noted(model):
    done = product.run(
        "chat", model=model, system=SYSTEM["content"], max_new_tokens=3, typed="Größe?\nHi\n"
    )
    assert done.stdout.startswith("Wha\n") and "cut off after 3 tokens" in done.stderr


def test_a_system_message_is_never_dropped(model, tmp_path):
    (tmp_path / "t.jinja").write_text(
        letters.template().replace("in messages", "in messages if m.role != 'system'")
    )
    flags = {"model": model, "prompt": "Hi", "system": "Be brief"}
    assert "no place for a system" in product.refusal(
        "generate", chat=True, chat_template=tmp_path / "t.jinja", **flags
    )
    assert "it needs --chat" in product.refusal("generate", **flags)
