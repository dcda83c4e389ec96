"""The simulated GPUs catch each kind of fault, count rightly, and compute as LibTorch does."""

import sys

import gpus
import product
import pytest

pytestmark = gpus.needed

RACE = "a race: "
IN_FLIGHT = "a host access to pinned memory in flight"
DIFFER = "collectives that differ between ranks"
PLANTED = {
    "read-after-write": RACE,
    "write-after-read": RACE,
    "write-after-write": RACE,
    "earlier-event": RACE,
    "device-memory": "a host access to device memory",
    "pinned-read": IN_FLIGHT,
    "pinned-write": IN_FLIGHT,
    "pinned-system-call": IN_FLIGHT,
    "another-thread": IN_FLIGHT,
    "another-gpu": "another GPU's memory",
    "freed": "outside any allocation",
    "overrun": "outside any allocation",
    "other-count": DIFFER,
    "other-type": DIFFER,
    "other-order": DIFFER,
    "left-out": DIFFER,
    "aborts-one-by-one": "ncclCommAbort would hang",
    "unknown-call": "cudaMallocManaged is not simulated",
    "unknown-kernel": "never registered is not simulated",
}


@pytest.mark.parametrize(("name", "message"), PLANTED.items(), ids=PLANTED)
def test_a_planted_fault_is_caught_and_the_correct_program_is_not(tmp_path, name, message):
    program, report = product.BIN / "planted_faults", tmp_path / "report.json"
    assert gpus.run(program, name, "sound", gpus=2).stderr == ""
    caught = gpus.run(program, name, "planted", gpus=2, report=report, status=gpus.FAULT)
    assert message in caught.stderr
    assert sum(gpu["races"] for gpu in gpus.counts(report)) == (message in (RACE, IN_FLIGHT))


def test_a_fault_fails_the_command_even_if_that_hides_it():
    script = f"{product.BIN}/planted_faults freed planted || true"
    gpus.run("sh", "-c", script, status=gpus.FAULT)
    gpus.run("sh", "-c", "exit 5", status=5)


def test_nvidia_smi():
    query = ["--query-gpu=index,memory.total,compute_cap", "--format=csv,noheader"]
    shown = gpus.run("nvidia-smi", *query, gpus=2, memory="24GiB", capability=120).stdout
    assert shown == "0, 24576 MiB, 12.0\n1, 24576 MiB, 12.0\n"


def run_torch(script, **machine):
    return gpus.run(sys.executable, "-c", "import torch\n" + script, **machine)


def test_the_counts_of_a_known_program(tmp_path):
    script = """
a = torch.ones(1024, 2048).cuda(1)
b = a + a
(a @ b.T).sum().item()"""
    run_torch(script, gpus=2, values=False, report=tmp_path / "report.json")
    idle, busy = gpus.counts(tmp_path / "report.json")
    assert not any(idle.values())
    matrix = 1024 * 2048 * 4
    assert busy.pop("peak_bytes") >= 2.5 * matrix
    assert busy == {
        "kernel_launches": 3,
        "gemms": 1,
        "gemm_flops": 2 * 1024 * 1024 * 2048,
        "unaligned_gemms": 0,
        "cudnn_plans": 0,
        "other_bytes": 3 * matrix + matrix // 2 + 4,
        "host_waits": 2,
        "pageable_copies": 1,
        "collective_bytes": 0,
        "races": 0,
    }


def test_unaligned_matmuls_are_counted(tmp_path):
    script = """
x, w = torch.ones(33, 64).cuda().half(), torch.ones(4099, 64).cuda().half()
x @ w[:4096].T, x.T @ x, x.float() @ w.float().T
x @ w.T, x[:, 1:57] @ w[:4096, :56].T, torch.addmm(w[:, 0].clone(), x, w.T)"""
    run_torch(script, report=tmp_path / "report.json")
    (counts,) = gpus.counts(tmp_path / "report.json")
    assert (counts["gemms"], counts["unaligned_gemms"]) == (6, 3)


def test_libtorchs_generator_attention_and_races():
    """The three checks share one program, since PyTorch takes seconds to start."""
    script = """
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend

def draw(seed):
    torch.cuda.manual_seed(seed)
    return torch.randn(2, 1000, device="cuda").cpu(), torch.randn(2, 1000, device="cuda").cpu()

host_state = torch.get_rng_state()
assert torch.equal(draw(1)[1], draw(1)[1])
assert not torch.equal(*draw(1)) and not torch.equal(draw(1)[0], draw(2)[0])
assert abs(draw(1)[0].std() - 1) < 0.1 and torch.equal(host_state, torch.get_rng_state())

qkv = torch.randn(3, 2, 4, 50, 64).half().float().requires_grad_()
attend(*qkv, is_causal=True).square().sum().backward()
for backend in SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION:
    on_gpu = qkv.detach().cuda().half().requires_grad_()
    with sdpa_kernel(backend):
        attend(*on_gpu, is_causal=True).square().sum().backward()
    torch.testing.assert_close(on_gpu.grad.cpu().float(), qkv.grad, rtol=0.01, atol=0.02)
log_sum_exp = torch.ops.aten._scaled_dot_product_flash_attention(*on_gpu.detach())[1]
torch.testing.assert_close(log_sum_exp.cpu(), (qkv[0] @ qkv[1].mT / 8).logsumexp(3))

print("sound so far", flush=True)
written = torch.ones(8, device="cuda")
with torch.cuda.stream(torch.cuda.Stream()):
    written.sum()"""
    done = run_torch(script, status=gpus.FAULT)
    assert done.stdout == "sound so far\n", done.stderr
    assert "a race: aten::sum" in done.stderr
