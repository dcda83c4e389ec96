"""A model with a token for each byte and a few special ones, so that samples read as text."""

import product
import tiny
import tokenizers
import transformers

PLAIN = (
    "{% for m in messages %}<go>{{ m.role }}:BODY<end>{% endfor %}"
    "{% if add_generation_prompt %}<go>assistant:{% endif %}"
)


def template(body="{{ m.content }}"):
    return PLAIN.replace("BODY", body)


def save(folder, positions=4096, weights=False):
    """Writes the config and a tokenizer that starts texts with <bos>, and weights if asked."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<bos>", "<eos>", "<go>", "<end>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", 256)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<bos>", eos_token="<eos>", chat_template=template()
    ).save_pretrained(folder)
    sizes = {"vocab_size": 272, "max_position_embeddings": positions, "eos_token_id": 257}
    model = tiny.make_model("llama", **sizes)
    (model if weights else model.config).save_pretrained(folder)
    return folder


def preview(model, data, **flags):
    return product.run_json("data", data, model=model, samples=10**6, **flags)


def marked(shown):
    """Each sample's text, with its targets in ⟦⟧."""
    return [
        "".join(f"⟦{s['text']}⟧" if s["trained"] else s["text"] for s in example["stretches"])
        for example in shown["examples"]
    ]
