"""Distillation, against plain PyTorch with whole logits."""

import json
import shutil
from dataclasses import replace

import gpus
import matrix
import oracle
import product
import pytest
import rollouts
import tiny
import torch
from dummy_weights import write_dummy_model

peft = pytest.importorskip("peft")

RECIPE = oracle.Recipe(steps=4)
TENSOR = {product.TP: 3, "tensor_parallel.tp_grain_size": 1}
LAYOUTS = {
    "stage 0": {"stage": 0, "nproc": 2, "pass_tokens": 0, "micro_batch": 6},
    "stage 2": {"stage": 2, "nproc": 3, "pass_tokens": 100, "head_rows": 7},
    "offload": {
        "nproc": 2,
        "recompute": True,
        "tile_tokens": 60,
        "settings": product.offloaded("cpu", "nvme"),
    },
    "sequence": {"nproc": 4, "settings": {product.SP: 2}, "stress_streams": product.STRESS},
    "tensor": {"nproc": 3, "head_rows": 16, "settings": TENSOR},
    "gpus": gpus.flags(2) | {"pass_tokens": 150},
}


def divergence(student, teacher, reverse=False, temperature=1):
    """The sum over the rows of two models' logits."""
    shared = min(student.shape[1], teacher.shape[1])
    p, q = ((one[:, :shared] / temperature).log_softmax(1) for one in (teacher.detach(), student))
    if reverse:
        p, q = q, p
    return (p.exp() * (p - q)).sum()


def on_the_data(teacher, **options):
    def loss(model, samples):
        rows = [
            (sample["input_ids"], torch.tensor(sample["labels"])[1:] != -100) for sample in samples
        ]
        student, theirs = (
            torch.cat(
                [one(input_ids=torch.tensor([ids])).logits[0, :-1][mask] for ids, mask in rows]
            )
            for one in (model, teacher)
        )
        return divergence(student.float(), theirs.float(), **options) / len(student)

    return loss


def resized(harness, folder, name, rows):
    """A model with the usual tokenizer, and another number of padding rows."""
    tiny.make_model(name, seed=1, vocab_size=rows).save_pretrained(folder)
    shutil.copy(harness.model() / "tokenizer.json", folder)
    return folder


@pytest.mark.gpu
@matrix.most_pairs(layout=list(LAYOUTS), reverse=[False, True], padded=["teacher", "student"])
def test_each_layout_and_resumed_on_another(harness, tmp_path, out, layout, reverse, padded):
    student, teacher = (
        resized(harness, tmp_path / role, name, tiny.VOCABULARY + 29 * (role == padded))
        for role, name in [("student", "llama"), ("teacher", "gemma2" if reverse else "qwen3-moe")]
    )
    options = {"reverse": reverse, "temperature": 2 if reverse else 1}
    expected = oracle.train(
        oracle.load(student), harness.samples, RECIPE, on_the_data(oracle.load(teacher), **options)
    )
    flags = {"model": student, "objective": "distill", "teacher": teacher, "save_steps": 2}
    flags |= {"divergence": reverse and "reverse", "temperature": reverse and 2}
    harness.train(out, recipe=replace(RECIPE, steps=2), **flags, **LAYOUTS[layout])
    run = harness.train(out, recipe=RECIPE, resume="auto", nproc=2, **flags)
    oracle.assert_matches(oracle.trajectory_of(run), expected)


@pytest.mark.gpu
def test_an_adapter_learns_from_a_hybrid_teacher_and_is_validated(harness, tmp_path, out):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(oracle.load(harness.model()), config).eval()
    model.save_pretrained(tmp_path / "adapter")
    loss = on_the_data(oracle.load(harness.model("qwen3.5")))
    expected = oracle.train(model, harness.samples, RECIPE, loss)
    flags = {"objective": "distill", "teacher": harness.model("qwen3.5"), "eval_data": harness.data}
    run = harness.train(out, recipe=RECIPE, adapter=tmp_path / "adapter", nproc=2, **flags)
    rollouts.assert_follows(run, expected)
    assert run.metrics[-1]["eval_loss"] == pytest.approx(
        loss(model, harness.samples).item(), rel=1e-4
    )


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["stage 2", "tensor"])
def test_on_policy(harness, tmp_path, out, layout):
    teacher = oracle.load(harness.model("qwen2"))

    def loss(model, batch):
        student, theirs = (
            torch.cat([rollouts.answer_logits(one, line) for line in batch[0]])
            for one in (model, teacher)
        )
        return divergence(student, theirs, reverse=True, temperature=0.8) / len(student)

    recipe = replace(RECIPE, batch=6)
    flags = {
        "objective": "distill",
        "teacher": harness.model("qwen2"),
        "on_policy": True,
        "divergence": "reverse",
    }
    flags |= {
        "temperature": 0.8,
        "max_new_tokens": 10,
        "stop": rollouts.STOPS,
        "log_completions": True,
    }
    data = product.write_jsonl(tmp_path / "prompts.jsonl", rollouts.PROMPTS)
    run = harness.train(out, recipe=recipe, data=data, eval_data=data, **flags, **LAYOUTS[layout])
    rollouts.assert_follows(run, rollouts.replay(oracle.load(harness.model()), out, recipe, loss))
    assert run.metrics[-1]["eval_loss"] < run.metrics[0]["initial_eval_loss"]


def test_a_teacher_in_nf4_is_the_model_that_a_4_bit_base_is(harness, tmp_path):
    flags = harness.flags(
        "llama-64",
        objective="distill",
        teacher=harness.model("llama-64"),
        lora_rank=2,
        max_steps=1,
        micro_batch=8,
        dtype="fp32",
    )

    def first_loss(base, teacher):
        run = product.train(
            tmp_path / f"{base}-{teacher}", quantize_base=base, quantize_teacher=teacher, **flags
        )
        return run.metrics[0]["loss"]

    assert first_loss("nf4", "nf4") < 1e-6 and first_loss(None, None) < 1e-6
    assert first_loss("nf4", None) > 1e-3 and first_loss(None, "nf4") > 1e-3


def test_a_teacher_with_other_tokens_is_refused(harness, tmp_path, out):
    teacher = shutil.copytree(harness.model(), tmp_path / "teacher")
    tokenizer = json.loads((teacher / "tokenizer.json").read_text())
    tokens = tokenizer["model"]["vocab"]
    tokens["a"], tokens["b"] = tokens["b"], tokens["a"]
    product.write_json(teacher / "tokenizer.json", tokenizer)
    flags = harness.flags(objective="distill", output=out)
    assert f'the id {tokens["b"]} is "a" to the model, but "b" to the teacher' in product.refusal(
        "train", teacher=teacher, **flags
    )
    assert '"<tool>" to the model, but no token to the teacher' in product.refusal(
        "train", teacher=harness.model(), add_tokens="<tool>", **flags
    )
    assert "--teacher is required" in product.refusal("train", **flags)


def test_a_resumed_run_does_not_change_its_teacher_unawares(harness, tmp_path, out):
    teacher = shutil.copytree(harness.model("qwen2"), tmp_path / "teacher")
    product.train(
        out, **harness.flags(objective="distill", teacher=teacher, max_steps=1, save_steps=1)
    )
    tiny.make_model("qwen2", seed=1).save_pretrained(teacher)
    assert "is not the teacher" in product.refusal("train", output=out, resume="auto", max_steps=2)
    product.train(out, resume="auto", max_steps=2, teacher=teacher, save_steps=1)
    as_sft = product.train(out, resume="auto", max_steps=3, objective="sft")
    assert as_sft.column("step") == [1, 2, 3]


def large_models(tmp_path, teacher):
    return {
        "objective": "distill",
        "model": write_dummy_model(tmp_path / "student", "0.5b", num_hidden_layers=4),
        "teacher": write_dummy_model(tmp_path / "teacher", teacher),
    }


@gpus.needed
@pytest.mark.xdist_group("large")
def test_memory_does_not_grow_with_tokens_times_vocabulary(tmp_path):
    flags = large_models(tmp_path, "0.5b") | {
        "no_export": True,
        "head_rows": 512,
        "recompute": True,
    }

    def peak(tokens):
        data = product.write_jsonl(tmp_path / "d.jsonl", [{"input_ids": [5] * tokens}])
        run = product.train(
            tmp_path / str(tokens),
            data=data,
            seq_len=tokens,
            **flags,
            **gpus.flags(1, capability=90, values=False),
        )
        return run.metrics[0]["peak_reserved_bytes"]

    each_token = (peak(16384) - peak(8192)) / 8192
    print(f"{each_token:.0f} bytes for each token")
    assert each_token < 151936 * 2 / 3  # a third of one model's logits in bf16


@gpus.needed
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(
    "more",
    matrix.quick_ones_of([{}, {"quantize_teacher": "nf4"}, {"set": f"{product.TP}=2"}], quick=[{}]),
    ids=str,
)
def test_a_run_fits_the_gpus_that_its_plan_asks_for(tmp_path, out, more):
    flags = (
        large_models(tmp_path, "a3b-two-layers")
        | {"seq_len": 4096, "nproc": 2, "grad_accum": 2}
        | more
    )
    least = product.run_json("plan", gpu_memory="1GiB", status=3, **flags)["device_bytes"]
    data = product.write_jsonl(tmp_path / "d.jsonl", [{"input_ids": [5] * 4096}] * 4)
    memory = f"{least // product.MIB + 64}MiB"
    product.train(
        out,
        data=data,
        no_export=True,
        **flags | gpus.flags(2, capability=90, memory=memory, values=False),
    )
