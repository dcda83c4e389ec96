"""With no flag but the model, the data and the length of the run, what transformers loads from the
export has learnt as much as TRL's model does in fp32."""

import csv
import functools

import gpus
import letters
import product
import pytest
import tiny
import torch
import transformers
from torch.nn.functional import cross_entropy, logsigmoid

datasets = pytest.importorskip("datasets")
peft = pytest.importorskip("peft")
trl = pytest.importorskip("trl")
pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.xdist_group("gain")]

METHODS = {"sft": {}, "lora": {"lora_rank": 8}, "dpo": {"objective": "dpo"}}
# The documented defaults, in the Trainer's words.
RATES = {"sft": 5e-5, "lora": 5e-5, "dpo": 1e-6}
TRAINER = {
    "per_device_train_batch_size": 1,
    "num_train_epochs": 1,
    "lr_scheduler_type": "constant",
    "bf16": False,
    "use_cpu": True,
    "gradient_checkpointing": False,
    "report_to": [],
    "save_strategy": "no",
    "disable_tqdm": True,
}


def read_pairs():
    with (product.ROOT / "examples/recipe/capitals.csv").open() as file:
        rows = list(csv.reader(file))[1:]
    return [{"prompt": q, "chosen": f" {good}", "rejected": f" {bad}"} for q, good, bad in rows]


def load(folder):
    """The weights as transformers loads them by default, converted to fp32."""
    return transformers.AutoModelForCausalLM.from_pretrained(folder).float().eval()


class Comparison:
    """One method on one base model. The seed chooses the order of the samples."""

    def __init__(self, folder, base, method, seed=None):
        self.base, self.method, self.seed = base, method, seed
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        self.tokenizer.pad_token = self.tokenizer.eos_token
        pairs = read_pairs()
        self.held_out = pairs[::5]
        records = [pair for pair in pairs if pair not in self.held_out]
        if method != "dpo":
            records = [{"prompt": r["prompt"], "completion": r["chosen"]} for r in records]
        data = product.write_jsonl(folder / "data.jsonl", records)
        self.flags = {"model": base, "data": data, "seed": seed, **METHODS[method]}
        self.start = self.scores(load(base))
        self.trls_gain = self.gain(self.train_with_trl(folder, records))

    def train_with_trl(self, folder, records):
        model = load(self.base)
        options = {"train_dataset": datasets.Dataset.from_list(records)}
        options |= {"processing_class": self.tokenizer}
        settings = TRAINER | {"output_dir": folder / "trl", "learning_rate": RATES[self.method]}
        if self.seed is not None:
            settings["seed"] = self.seed
        if self.method == "lora":  # from the same random start
            product.train(folder / "fresh", max_steps=0, **self.flags)
            model = peft.PeftModel.from_pretrained(
                model, folder / "fresh/adapter", is_trainable=True
            )
        if self.method == "dpo":
            trainer = trl.DPOTrainer(model, load(self.base), trl.DPOConfig(**settings), **options)
        else:
            trainer = trl.SFTTrainer(model, trl.SFTConfig(**settings), **options)
        trainer.train()
        return trainer.model.eval()

    @torch.no_grad()
    def scores(self, model):
        """The log-probabilities of each held-out pair's answers."""

        def score(prompt, answer):
            first = len(self.tokenizer(prompt).input_ids)
            ids = torch.tensor(self.tokenizer(prompt + answer + self.tokenizer.eos_token).input_ids)
            logits = model(input_ids=ids[None]).logits[0]
            return -cross_entropy(logits[first - 1 : -1], ids[first:], reduction="sum").item()

        sides = ("chosen", "rejected") if self.method == "dpo" else ("chosen",)
        return torch.tensor([[score(p["prompt"], p[s]) for s in sides] for p in self.held_out])

    def gain(self, model):
        """The fall of the held-out loss."""
        rise = self.scores(model) - self.start
        if self.method != "dpo":
            return rise.mean().item()
        return (
            (logsigmoid(0.1 * (rise[:, 0] - rise[:, 1])) - logsigmoid(torch.zeros(1))).mean().item()
        )

    def our_gain(self, out, **flags):
        product.train(out, **self.flags, **flags)
        gains = []
        if self.method == "lora":
            gains.append(
                self.gain(peft.PeftModel.from_pretrained(load(self.base), out / "adapter"))
            )
            product.run("consolidate", out / "adapter", out / "model")
        gains.append(self.gain(load(out / "model")))
        return min(gains)


def check(comparisons, folder, **flags):
    ours = [one.our_gain(folder / f"out-{one.seed}", **flags) for one in comparisons]
    trls = [one.trls_gain for one in comparisons]
    print(f"{sum(ours) / sum(trls):.1%} of TRL's gain: {ours} against {trls}")
    assert sum(ours) >= 0.9 * sum(trls) > 0


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    return functools.cache(lambda *case: Comparison(tmp_path_factory.mktemp("gain"), *case))


@pytest.fixture(scope="module")
def small_base(tmp_path_factory):
    """A model in bf16, as published ones are. A default update is far below its weights' ulp."""
    folder = letters.save(tmp_path_factory.mktemp("base"))
    sizes = {"hidden_size": 96, "intermediate_size": 384, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 3, "vocab_size": 272, "max_position_embeddings": 256}
    tiny.make_model("llama", eos_token_id=257, **sizes).bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("method", "flags"),
    [
        *((method, {"dtype": dtype}) for method in METHODS for dtype in (None, "bf16")),
        pytest.param("dpo", gpus.flags(), marks=gpus.needed),
    ],
)
def test_a_small_model(comparison, small_base, tmp_path, method, flags):
    check([comparison(small_base, method)], tmp_path, **flags)


@pytest.mark.full
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [None, "bf16"])
def test_a_published_model(comparison, tmp_path, dtype, method):
    check([comparison("HuggingFaceTB/SmolLM2-135M", method)], tmp_path, dtype=dtype)


@pytest.mark.full
@pytest.mark.parametrize("method", METHODS)
def test_a_published_model_that_does_not_bear_bf16(comparison, tmp_path, method):
    """Its attention scores are so large that even fp32's rounding moves a gradient by 0.4%, and the
    gain of a full fine-tune by over a tenth. So the bound is on the sum of four runs."""
    seeds = [None, 1, 2, 3] if method == "sft" else [None]
    check([comparison("EleutherAI/pythia-70m", method, seed) for seed in seeds], tmp_path)
