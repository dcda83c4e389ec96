"""The reference: transformers and plain PyTorch, in one process, on padded batches."""

import importlib
import math
import re
from dataclasses import dataclass, field

import product
import tiny
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Recipe:
    steps: int = 10
    batch: int = 36
    lr: float = 3e-3
    weight_decay: float = 0.1
    eps: float = 1e-6
    clip: float = 0.25
    dtype: str = "fp32"
    loss_scale: float = 1
    optimizer: str = "AdamW"
    settings: tuple = ()  # of an optimizer that has no `eps`, as pairs of a name and a value
    rates: tuple = ()  # for each step, in place of `lr`
    no_decay_of_vectors: bool = False
    skipped: tuple = ()  # steps, from 1

    @property
    def optimizer_parameters(self):
        own = (
            {"eps": self.eps} if self.optimizer.lower().startswith("adam") else dict(self.settings)
        )
        return {"lr": self.lr, "weight_decay": self.weight_decay, **own}


# For MoE models: with more steps, rounding would in the end route some token to another expert.
BRIEF = Recipe(steps=4)
# Every step takes all the samples, since the 16-bit error of a step of two samples is mostly luck.
FULL_BATCH_BF16 = Recipe(batch=78, dtype="bf16")


@dataclass
class Trajectory:
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    start: dict = field(default_factory=dict)
    weights: dict = field(default_factory=dict)


def load(folder, dtype=torch.float32):
    """Loads a model with dropout off and its vision tower frozen. Only transformers' eager
    attention applies soft-capping, and only its eager experts take any size."""
    config = transformers.AutoConfig.from_pretrained(folder)
    capped = getattr(config, "attn_logit_softcapping", 0)
    options = {
        "attn_implementation": "eager" if capped else None,
        "experts_implementation": "eager",
    }
    model = tiny.auto_class(config).from_pretrained(folder, dtype=dtype, **options).eval()
    for name, parameter in model.named_parameters():
        if hasattr(config, "text_config") and not re.search("language_model|lm_head", name):
            parameter.requires_grad = False
    return model


def mean_loss(model, samples):
    def padded(key, filler):
        rows = [torch.tensor(sample.get(key, sample["input_ids"])) for sample in samples]
        return pad_sequence(rows, batch_first=True, padding_value=filler)

    # Padding is on the right, where causal attention never looks.
    return model(input_ids=padded("input_ids", 0), labels=padded("labels", -100)).loss


def train(model, samples, recipe, loss_of=mean_loss):
    """Trains an fp32 model in place. A 16-bit recipe keeps fp32 master weights."""
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    masters = {name: p.detach().float().clone() for name, p in parameters.items()}
    model.to(DTYPES[recipe.dtype])
    undecayed = [m for m in masters.values() if recipe.no_decay_of_vectors and m.dim() == 1]
    decayed = [m for m in masters.values() if not (recipe.no_decay_of_vectors and m.dim() == 1)]
    optimizers = (
        importlib.import_module("lion_pytorch") if recipe.optimizer == "Lion" else torch.optim
    )
    optimizer = getattr(optimizers, recipe.optimizer)(
        [{"params": decayed}, {"params": undecayed, "weight_decay": 0}],
        **recipe.optimizer_parameters,
    )
    result = Trajectory(start={name: m.clone() for name, m in masters.items()}, weights=masters)
    for step in range(recipe.steps):
        if step + 1 in recipe.skipped:
            continue
        first = step % math.ceil(len(samples) / recipe.batch) * recipe.batch
        loss = loss_of(model, samples[first : first + recipe.batch])
        model.zero_grad()
        (loss * recipe.loss_scale).backward()
        for name, master in masters.items():
            master.grad = parameters[name].grad.float() / recipe.loss_scale
        norm = torch.nn.utils.clip_grad_norm_(masters.values(), recipe.clip)
        for group in optimizer.param_groups:
            group["lr"] = recipe.rates[step] if recipe.rates else recipe.lr
        optimizer.step()
        with torch.no_grad():
            for name, master in masters.items():
                parameters[name].copy_(master)
        result.losses.append(loss.item())
        result.norms.append(norm.item())
    return result


def trajectory_of(run):
    applied = [line for line in run.metrics if not line["skipped"]]
    losses, norms = ([line[key] for line in applied] for key in ("loss", "grad_norm"))
    weights = run.weights
    renamed = (
        "embed_out|experts|language_model|layer_scalar|backbone"  # or no parameter, in transformers
    )
    if (run.output / "model").exists() and any(re.search(renamed, name) for name in weights):
        loaded = load(run.output / "model").named_parameters()
        weights = {name: p.detach() for name, p in loaded if p.requires_grad}
    return Trajectory(losses, norms, weights=weights)


def saved_weights(model, folder):
    """The tensors as transformers writes them, which for some families differ in name and shape
    from the model's parameters."""
    model.save_pretrained(folder)
    return product.read_weights(folder)


def joined(trajectories):
    """Several runs as one, whose errors are those of them all."""
    whole = Trajectory()
    for index, part in enumerate(trajectories):
        whole.losses += part.losses
        whole.norms += part.norms
        whole.weights |= {(index, name): tensor for name, tensor in part.weights.items()}
    return whole


def relative_errors(actual, expected):
    return [abs(a - e) / abs(e) for a, e in zip(actual, expected, strict=True)]


def assert_matches(ours, reference):
    """The fp32 bounds: 1e-4 at every step, and every tensor within 1% of how far it moved."""
    assert max(relative_errors(ours.losses, reference.losses)) < 1e-4
    assert max(relative_errors(ours.norms, reference.norms)) < 1e-4
    assert ours.weights.keys() == reference.weights.keys()
    for name, expected in reference.weights.items():
        moved = (expected - reference.start[name]).norm()
        assert (ours.weights[name] - expected).norm() < 0.01 * moved, name


def errors(trajectory, exact):
    """The distance from the fp32 run, over all steps and all tensors."""
    squares = [((trajectory.weights[n] - w) ** 2).sum().item() for n, w in exact.weights.items()]
    return {
        "loss": math.hypot(*relative_errors(trajectory.losses, exact.losses)),
        "norm": math.hypot(*relative_errors(trajectory.norms, exact.norms)),
        "weights": math.sqrt(sum(squares)),
    }


def assert_as_accurate(ours, pytorch, exact):
    """The 16-bit bound: at most three times PyTorch's error in that precision."""
    allowed = errors(pytorch, exact)
    for kind, error in errors(ours, exact).items():
        assert error <= 3 * allowed[kind], (kind, error, allowed[kind])


def assert_none_stands_out(ours, pytorch, exact):
    """For lists of 16-bit runs: no error is above four times the root mean square of PyTorch's. The
    bound on four runs together would let one of them reach nearly six times."""
    pooled = errors(joined(pytorch), joined(exact))
    for index, pair in enumerate(zip(ours, exact, strict=True)):
        for kind, error in errors(*pair).items():
            typical = pooled[kind] / math.sqrt(len(ours))
            assert error <= 4 * typical, (index, kind, error, typical)
