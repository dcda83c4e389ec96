"""The scripts that take zerotrain to a real GPU."""

import csv
import os
import subprocess
import sys
from collections import Counter

import pytest
from product import BIN, ROOT


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def output_of(*command, status=0, **env):
    env = os.environ | {name: str(value) for name, value in env.items()}
    done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=ROOT)
    assert done.returncode == status, done.stderr
    return done.stdout


def test_each_group_ends_within_nine_minutes():
    seconds = Counter()
    for line in output_of("scripts/gpu-check", "--list").splitlines():
        _, group, limit, *_ = line.split()
        seconds[group] += int(limit)
    del seconds["-"]
    assert "first" in seconds and max(seconds.values()) < 9 * 60


def test_nothing_is_installed_into_the_users_python(tmp_path):
    program(tmp_path / "cache/env/bin/pip", "")
    program(tmp_path / "cache/env/bin/python", "echo the cache")
    users = program(tmp_path / "python3", "echo the user")
    script = f"source scripts/lib/setup.sh; python={users}; pip_install anything"
    assert output_of("bash", "-c", script, ZEROTRAIN_CACHE=tmp_path / "cache") == "the cache\n"


@pytest.mark.parametrize(
    ("known", "built"),
    [
        ("70 75 80 86 87 89 90", "75-real;80-real;90"),  # CUDA 12.0 to 12.6
        ("75 80 86 87 88 89 90 100 110 103 120 121", "75-real;80-real;90-real;100-real;120"),
    ],
)
def test_a_wheel_is_built_for_the_architectures_that_nvcc_knows(tmp_path, known, built):
    nvcc = program(tmp_path / "nvcc", f'[ "$1" = --list-gpu-code ] && printf "sm_%s\\n" {known}')
    (tmp_path / "show.cmake").write_text(f"""
        include({ROOT}/cmake/CudaArchitectures.cmake)
        zerotrain_cuda_architectures(chosen {nvcc} 75 80 90 100 120)
        message(STATUS "${{chosen}}")""")
    assert output_of("cmake", "-P", tmp_path / "show.cmake") == f"-- {built}\n"


def test_a_failed_contestant_does_not_hide_the_others(tmp_path):
    program(
        tmp_path / "bin/zerotrain",
        f'case "$*" in *zerotrain-2*) exit 1;; esac; exec {BIN}/zerotrain "$@"',
    )
    flags = ["--shape=50m", "--ranks=1", "--length=8", "--steps=1", "--dtype=fp32", "--only"]
    line = [sys.executable, "benchmarks/throughput.py", *flags, "zerotrain-2", "zerotrain-3"]
    table = output_of(*line, status=1, ZEROTRAIN_BUILD_DIR=tmp_path)
    rates = {row.split()[1]: row.split()[3] for row in table.splitlines()[2:]}
    assert rates["zerotrain-2"] == "failed" and float(rates["zerotrain-3"]) > 0


def test_the_table_of_kernels_holds_one_step(tmp_path):
    update = [("sum_squares", 2), ("optimizer_update", 5), ("optimizer_update", 5)]
    launches = [
        ("check", 9),
        *update,
        ("gemm", 7),
        *update,
        ("gemm", 1000),
        ("gemm", 3000),
        *update,
    ]
    lines = [
        f"{i}0000\t{i * 10000 + ns}\t8\t256\t{name}\n" for i, (name, ns) in enumerate(launches)
    ]
    (tmp_path / "trace.tsv").write_text("".join(reversed(lines)))
    program(tmp_path / "bin/zerotrain", f'cp {tmp_path}/trace.tsv "$KERNEL_TRACE_FOLDER"')
    (tmp_path / "bin/libkernel_trace.so").touch()
    line = [sys.executable, "benchmarks/kernel_times.py", "--table", tmp_path / "times.tsv"]
    output_of(*line, ZEROTRAIN_BUILD_DIR=tmp_path)
    with (tmp_path / "times.tsv").open() as file:
        rows = csv.DictReader(file, delimiter="\t")
        table = [(row["kernel"], row["launches"], row["total_ns"]) for row in rows]
    assert table == [
        ("gemm", "2", "4000"),
        ("optimizer_update", "2", "10"),
        ("sum_squares", "1", "2"),
    ]
