"""Compares a chat's samples with the prompts that transformers gives its turns."""

import json
import subprocess
from dataclasses import dataclass

import product


def samples_of(folder, records):
    """For each record its "samples", or the "error" that refuses it."""
    done = subprocess.run(
        [product.BIN / "print_chats", folder],
        input="".join(json.dumps(record) + "\n" for record in records),
        capture_output=True,
        text=True,
        timeout=product.TIMEOUT_S,
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.split("\n")[:-1]]


@dataclass
class Trained:
    prompt_ids: list
    prompt: str
    answer: str


def trained_in(tokenizer, samples):
    """Each run of consecutive targets, with all that precedes it in its sample."""
    found = []
    for sample in samples:
        ids, labels = sample["input_ids"], [*sample["labels"], -100]
        for at, label in enumerate(labels):
            if label != -100 and (at == 0 or labels[at - 1] == -100):
                answer = labels[at : labels.index(-100, at)]
                found.append(Trained(ids[:at], *map(tokenizer.decode, (ids[:at], answer))))
    return found


def trained_places(messages):
    return [i for i, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight", 1)]


def rendered(tokenizer, record, turns, generation_prompt):
    return tokenizer.apply_chat_template(
        record["messages"][:turns],
        chat_template=record.get("template"),
        tools=record.get("tools"),
        add_generation_prompt=generation_prompt,
        tokenize=False,
        **record.get("chat_template_kwargs", {}),
    )


def prompts_of(tokenizer, record):
    return [rendered(tokenizer, record, at, True) for at in trained_places(record["messages"])]
