"""The simulator's clock: what work costs, and how streams, waits and ranks add up."""

import re
import shutil
import subprocess
import sys

import gpus
import product
import pytest
from dummy_weights import write_dummy_model

pytestmark = gpus.needed

# An H100's prices.
LAUNCH = 5e-6
KERNEL = 3.2e-6
BANDWIDTH = 2770e9
FILL = KERNEL + 2**30 / BANDWIDTH
UPLOAD = 4e-6 + 2**24 / 50e9


def prefix(folder, count=1, gpu="h100"):
    line = [gpus.SIMULATOR, "--gpus", count, "--gpu", gpu, "--no-values"]
    return [*map(str, line), "--report", str(folder / "report.json"), "--"]


def reports_of(folder, *command, count=1):
    subprocess.run([*prefix(folder, count), *command], check=True, timeout=product.TIMEOUT_S)
    return gpus.counts(folder / "report.json")


def about(seconds):
    """Up to a few launches, which take far less than any work here."""
    return pytest.approx(seconds, abs=4 * LAUNCH)


SCHEDULES = {
    "overlap": max(FILL, UPLOAD),
    "stream-wait": FILL + UPLOAD,
    "host-wait": FILL + UPLOAD,
    "thread-wait": FILL + UPLOAD,
    "two-kernels": 2 * FILL,  # on two streams, but each could fill the GPU alone
    "launches": 1000 * LAUNCH,
}


@pytest.mark.parametrize(("name", "seconds"), SCHEDULES.items(), ids=SCHEDULES)
def test_a_known_schedule(tmp_path, name, seconds):
    (report,) = reports_of(tmp_path, product.BIN / "timed_programs", name)
    assert report["estimated_seconds"] == about(seconds)


def test_a_collective_waits_for_its_last_rank(tmp_path):
    all_reduce = 2 * (13e-6 + 2**27 / 251e9)
    for report in reports_of(tmp_path, product.BIN / "timed_programs", "late-rank", count=2):
        assert report["estimated_seconds"] == about(FILL + all_reduce)


def test_processes_that_take_turns_add_up(tmp_path):
    once = f"{product.BIN}/timed_programs overlap"
    (report,) = reports_of(tmp_path, "sh", "-c", f"{once} && {once}")
    assert report["estimated_seconds"] == about(2 * FILL)
    assert report["kernels"]["memset"]["launches"] == 2


def test_libtorchs_operators_cost_what_the_table_says(tmp_path):
    """In one program, since it takes seconds to start."""
    script = """
import torch
def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda")
square, heads = empty(8192, 8192), empty(2, 4096, 32, 128)
square @ square, square + square, square * square.T
ends = torch.arange(512, 8193, 512, dtype=torch.int32).cuda()
torch._grouped_mm(square, empty(16, 1024, 8192).mT, ends)
codes, scales = square.view(torch.float8_e4m3fn), torch.empty(8192, 1, device="cuda")
torch._scaled_mm(codes, codes.T, scales, scales.T, out_dtype=torch.bfloat16)
torch.ops.aten._flash_attention_forward(heads, heads, heads, None, None, 4096, 4096, 0, True, False)
"""
    kernels = reports_of(tmp_path, sys.executable, "-c", script)[0]["kernels"]

    def assert_costs(name, flops, rate):
        assert kernels[name]["flops"] == pytest.approx(flops)
        assert flops / kernels[name]["estimated_seconds"] == pytest.approx(rate, rel=0.03)

    assert_costs("aten::mm", 2 * 8192**3, 709e12)
    assert_costs("aten::_scaled_mm", 4 * 8192**3, 1128e12)
    assert_costs("aten::_grouped_mm", 2 * 8192**2 * 1024, 475e12)
    assert_costs("aten::_flash_attention_forward", 2 * 32 * 2 * 4096 * 4097 * 128, 538e12 / 1.7)
    assert kernels["aten::add"]["estimated_seconds"] == about(6 * 8192**2 / BANDWIDTH)
    assert kernels["aten::mul"]["estimated_seconds"] > kernels["aten::add"]["estimated_seconds"]


def simulator_with_registers(folder, registers):
    """A copy of the simulator whose build says that every kernel needs this many registers."""
    (folder / "bin").mkdir(parents=True)
    for library in product.BIN.glob("libsimulated_*.so"):
        (folder / "bin" / library.name).symlink_to(library)
    shutil.copy(product.BIN.parent / "own_kernels.ptx", folder)
    report = (product.BIN.parent / "own_kernels.sm_90").read_text()
    (folder / "own_kernels.sm_90").write_text(re.sub(r"Used \d+", f"Used {registers}", report))
    return shutil.copy(gpus.SIMULATOR, folder / "bin")


def test_a_runs_kernels_are_priced_as_compiled_and_no_count_changes(tmp_path):
    model = write_dummy_model(tmp_path / "model", "odd-vocabulary")
    data = product.write_jsonl(tmp_path / "data.jsonl", [{"input_ids": [7] * 4096}])

    def train(name, line):
        flags = {"dtype": "bf16", "attention": "flash", "peak_tflops": 989, "no_export": True}
        flags |= {"model": model, "data": data, "seq_len": 4096, "device": "cuda", "prefix": line}
        product.run("train", output=tmp_path / name, **flags)
        (report,) = gpus.counts(tmp_path / "report.json")
        del report["host_waits"]  # start-up's waits vary a little
        return report

    def seconds_of(kernel, kernels):
        return kernels[f"zerotrain::cuda::{kernel}_kernel"]["estimated_seconds"]

    timed = train("timed", prefix(tmp_path))
    seconds, kernels = timed.pop("estimated_seconds"), timed.pop("kernels")
    assert seconds > kernels["aten::mm"]["estimated_seconds"] > 0
    plain = gpus.prefix(capability=90, values=False, report=tmp_path / "report.json")
    assert timed == train("plain", plain)

    update = kernels["zerotrain::cuda::optimizer_update_kernel"]
    assert 0.6 < update["bytes"] / update["estimated_seconds"] / BANDWIDTH < 1
    bloated = simulator_with_registers(tmp_path / "build", 255)
    slower = train("bloated", [bloated, *prefix(tmp_path)[1:]])["kernels"]
    assert seconds_of("norm_forward", slower) > 1.2 * seconds_of("norm_forward", kernels)


def test_a_gpu_sets_the_capability_and_the_memory(tmp_path):
    query = ["nvidia-smi", "--query-gpu=memory.total,compute_cap", "--format=csv,noheader"]
    shown = subprocess.check_output([*prefix(tmp_path, gpu="rtx4090"), *query], text=True)
    assert shown == "24576 MiB, 8.9\n"
