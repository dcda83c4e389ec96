"""The programs in examples/, against plain LibTorch and transformers."""

import random
import subprocess

import oracle
import product
import pytest
import tiny
import torch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        product.ON_GPU and torch.cuda.device_count() < 3,
        reason=product.machine_limit("the examples take 3 GPUs"),
    ),
]


def output_of(program, *arguments):
    line = [str(word) for word in (product.BIN / program, *arguments)]
    done = subprocess.run(line, capture_output=True, text=True, timeout=product.TIMEOUT_S)
    assert done.returncode == 0, done.stderr
    return done.stdout


def numbers_of(program, *arguments):
    return [float(line) for line in output_of(program, *arguments).split()]


def test_finetune(harness, out):
    log = output_of("example_finetune", harness.model(), harness.data, out)
    assert log.count("step ") == len(product.read_metrics(out)) == 10
    oracle.load(out / "model")


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["zero_optimization.stage=0", "zerotrain.nproc=1"],
        ["zerotrain.nproc=3", "zerotrain.recompute=true"]
        + [f"{key}={value}" for key, value in product.offloaded("cpu", "cpu").items()],
    ],
)
def test_the_custom_model_trains_as_under_plain_libtorch(out, settings):
    expected = numbers_of("plain_spiral")
    losses = numbers_of("example_custom_model", out, *settings)
    assert losses == pytest.approx(expected[:40], rel=1e-3) and losses[-1] < losses[0] / 4
    weights = product.read_weights(out / "model")["output.weight"].flatten().tolist()
    assert weights == pytest.approx(expected[40:], abs=1e-4)


def test_a_policy_learns_from_its_rewards(harness):
    rewards = numbers_of("example_policy", harness.model())
    assert sum(rewards[:3]) / 3 < 0.65 and sum(rewards[-3:]) / 3 > 0.9


def test_grpo_with_a_reward_in_cpp(harness, tmp_path, out):
    prompts = product.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt_ids": [1]}] * 2)
    numbers_of("example_grpo", harness.model(), prompts, out)
    rewards = [line["rewards/even"] for line in product.read_metrics(out)]
    assert sum(rewards[:3]) / 3 < 2.6 and sum(rewards[-3:]) / 3 > 3.6


def test_distillation(harness, tmp_path, out):
    ids = torch.tensor(random.Random(0).choices(range(tiny.VOCABULARY), k=8 * 32)).view(8, 1, 32)
    (tmp_path / "ids").write_text(" ".join(map(str, ids.flatten().tolist())))
    folders = [harness.model("llama"), harness.model("phi3")]  # 9 heads, and 4
    losses = numbers_of("example_distill", *folders, tmp_path / "ids", out)

    teacher, student = map(oracle.load, folders)
    optimizer = torch.optim.AdamW(student.parameters(), 1e-3, weight_decay=0)
    expected = []
    for batch in ids:
        learnt, taught = (m(batch).logits[0, :-1].log_softmax(1) for m in (student, teacher))
        loss = torch.nn.functional.kl_div(
            learnt, taught.detach(), reduction="batchmean", log_target=True
        )
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1)
        optimizer.step()
        expected.append(loss.item())
    assert losses == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(
        oracle.load(out)(ids[0]).logits, student(ids[0]).logits, atol=2e-3, rtol=0
    )
