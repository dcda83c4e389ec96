"""Each family on ragged samples, at the sizes by which a GPU picks its kernels: its published head
sizes and expert size, and a vocabulary that leaves the published one's remainder by 128."""

import itertools
import random
from dataclasses import replace

import gpus
import oracle
import product
import pytest
import tiny
import torch

SMALL = {"hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 2048}
SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
WINDOW = {"sliding_window": 128}
GEMMA = WINDOW | {"head_dim": 256, "query_pre_attn_scalar": 256}
GEMMA4 = WINDOW | {"head_dim": 256, "global_head_dim": 512}
GEMMA4_SHARING = {"num_hidden_layers": 5, "hidden_size_per_layer_input": 256}
GEMMA4_MOE = {"layer_types": ["sliding_attention", "full_attention"], "moe_intermediate_size": 704}
HYBRID = {"head_dim": 256, "layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
LATENT = SMALL | {"num_key_value_heads": 2, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
MAMBA = {k: v for k, v in SMALL.items() if k != "num_hidden_layers"} | {"head_dim": 128}
MAMBA |= {"n_groups": 1, "mamba_num_heads": 2, "ssm_state_size": 128, "use_bias": False}
GPT2 = {"n_head": 2, "n_inner": 128, "n_positions": 1024}


def with_head_size(head_size):
    """For the families whose heads divide the hidden size among them."""
    return SMALL | {"hidden_size": 2 * head_size, "initializer_range": 0.05}


# A model of `tiny`: its published vocabulary, and the other changes.
PUBLISHED = {
    "llama": (128256, SMALL | {"head_dim": 128}),
    "smollm3": (128256, with_head_size(128)),
    "mistral": (32768, SMALL | WINDOW | {"head_dim": 128}),
    "ministral3": (131072, SMALL | {"head_dim": 128}),
    "qwen2": (151936, with_head_size(64)),
    "qwen3": (151936, SMALL | {"head_dim": 128}),
    "phi3": (32064, with_head_size(96) | WINDOW),
    "gemma2": (256000, SMALL | GEMMA),
    "gemma3": (262208, SMALL | GEMMA),
    "gemma4": (262144, SMALL | GEMMA4 | GEMMA4_SHARING),
    "gemma4-moe": (262144, SMALL | GEMMA4 | GEMMA4_MOE),
    "mixtral": (
        32000,
        SMALL | WINDOW | {"head_dim": 128, "intermediate_size": 14336, "hidden_size": 16},
    ),
    "qwen3-moe": (151936, SMALL | {"head_dim": 128, "moe_intermediate_size": 768}),
    "gpt-oss": (201088, SMALL | WINDOW | {"head_dim": 64, "intermediate_size": 2880}),
    "qwen3.5": (248320, SMALL | HYBRID),
    "qwen3.5-moe": (
        248320,
        SMALL | HYBRID | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    ),
    "gpt-neox": (50304, with_head_size(80)),
    "gptj": (50400, GPT2 | {"n_embd": 512, "rotary_dim": 64, "initializer_range": 0.03}),
    "gpt2": (50257, GPT2 | {"n_embd": 128}),
    "nemotron-h": (131072, MAMBA | {"mamba_head_dim": 80}),
    "nemotron-h-moe": (131072, MAMBA | {"mamba_head_dim": 64, "moe_intermediate_size": 1856}),
    "olmo3": (100278, with_head_size(128) | WINDOW | {"layer_types": GEMMA4_MOE["layer_types"]}),
    "granite": (49159, with_head_size(64)),
    "minimax-m2": (200064, SMALL | {"head_dim": 128, "intermediate_size": 1536}),
    "glm4-moe": (151552, SMALL | {"head_dim": 128, "moe_intermediate_size": 1408}),
    "deepseek-v3": (
        129280,
        LATENT
        | {"qk_nope_head_dim": 128, "v_head_dim": 128, "q_lora_rank": 1536}
        | {"moe_intermediate_size": 2048, "n_shared_experts": 1},
    ),
    "glm4-moe-lite": (
        154880,
        LATENT | {"qk_nope_head_dim": 192, "v_head_dim": 256, "moe_intermediate_size": 1536},
    ),
    "lfm2": (65536, with_head_size(64)),
}
# Flash takes these in one call, and the memory-efficient kernel in two.
LENGTHS = [600, 40, 2, 33, 57]


class NearTies(torch.overrides.TorchFunctionMode):
    """Collects the tokens whose choice of experts fp16's rounding could change."""

    def __init__(self):
        super().__init__()
        self.tokens = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_routing = function in (torch.topk, torch.Tensor.topk) and args[0].dim() == 2
        if is_routing and (k := result[0].size(1)) < args[0].size(1):
            best = args[0].topk(k + 1).values
            largest = args[0].nan_to_num(neginf=0).abs().amax(1)  # other groups' experts are masked
            is_near = best[:, -2] - best[:, -1] < 4e-3 * largest
            self.tokens.update(is_near.nonzero().flatten().tolist())
        return result


@torch.no_grad()
def redraw_near_ties(model, ids, rng):
    """In fp16, one token that goes to another expert outweighs all other errors together."""
    for _ in range(1000):
        with NearTies() as ties:
            model(input_ids=torch.tensor([ids]))
        if not ties.tokens:
            return
        for position in ties.tokens:
            ids[position] = rng.randrange(128)
    pytest.fail("some tokens stay near a tie")


def check(harness, folder, name, capability, lengths=LENGTHS, **machine):
    """One step of plain SGD, so that the weights' error is the gradient's."""
    vocabulary, sizes = PUBLISHED[name]
    model = folder / "model"
    tiny.make_model(name, vocab_size=128 + vocabulary % 128, **sizes).save_pretrained(model)
    rng = random.Random(0)
    samples = [{"input_ids": [rng.randrange(128) for _ in range(n)]} for n in lengths]
    for sample in samples if capability < 80 and tiny.has_experts(name) else []:
        redraw_near_ties(oracle.load(model), sample["input_ids"], rng)
    data = product.write_jsonl(folder / "data.jsonl", samples)
    exact = oracle.Recipe(
        steps=1, batch=len(samples), optimizer="SGD", lr=1, weight_decay=0, clip=1e9
    )
    recipe = replace(
        exact,
        dtype="bf16" if capability >= 80 else "fp16",
        loss_scale=1 if capability >= 80 else 256,
    )
    options = {"model": model, "data": data, "micro_batch": len(samples), "export_dtype": "fp32"}
    run = harness.train(folder / "out", recipe=recipe, **options, **machine)
    assert "warning" not in run.log
    if tiny.has_experts(name):
        assert ("in one launch, by LibTorch" in run.log) == (capability // 10 in (9, 10))
        has_cutlass = gpus.HAS_CUTLASS and capability // 10 in (8, 12)
        assert ("in one launch, by CUTLASS" in run.log) == has_cutlass

    def one_by_one(model, batch):
        """The mean loss, computed without padding, which would take five times as long."""
        targets = [len(sample["input_ids"]) - 1 for sample in batch]
        losses = (n * oracle.mean_loss(model, [s]) for n, s in zip(targets, batch, strict=True))
        return sum(losses) / sum(targets)

    expected = oracle.train(oracle.load(model), samples, exact, one_by_one)
    pytorch = oracle.train(oracle.load(model), samples, recipe, one_by_one)
    ours = oracle.errors(oracle.trajectory_of(run), expected)
    assert ours["weights"] <= 3 * oracle.errors(pytorch, expected)["weights"]
    assert ours["loss"] < 0.01


@gpus.needed
@pytest.mark.parametrize(
    ("name", "capability"),
    [
        # Without --full, the families take the capabilities in turn.
        pytest.param(name, capability, marks=[pytest.mark.full] * (capability != in_turn))
        for name, in_turn in zip(PUBLISHED, itertools.cycle(gpus.CAPABILITIES))
        for capability in gpus.CAPABILITIES
    ],
)
def test_on_each_capability(harness, tmp_path, name, capability):
    check(harness, tmp_path, name, capability, **gpus.flags(capability=capability))


@gpus.needed
def test_layers_that_cut_the_samples_into_different_calls(harness, tmp_path):
    """Gemma 4 takes flash for heads of 256, and the memory-efficient kernel for those of 512."""
    check(
        harness,
        tmp_path,
        "gemma4-moe",
        90,
        [1500, 200, 200, 200, 200],
        **gpus.flags(capability=90),
    )


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.skipif(not product.ON_GPU, reason=product.machine_limit("it needs a GPU"))
@pytest.mark.parametrize("name", PUBLISHED)
def test_on_this_gpu(harness, tmp_path, name):
    major, minor = torch.cuda.get_device_capability()
    check(harness, tmp_path, name, 10 * major + minor)
