"""Runs the zerotrain binary as a user would."""

import json
import os
import re
import subprocess
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import pytest
from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("ZEROTRAIN_BUILD_DIR", ROOT / "build")) / "bin"
# The environment in which Python imports the zerotrain package of the build folder.
PACKAGE = {"PYTHONPATH": str(BIN.parent / "python")}
ON_GPU = os.environ.get("ZEROTRAIN_TEST_DEVICE") == "cuda"
# Left to itself a run takes every GPU, and the tests' sizes do not divide by every count.
GPU_FLAGS = {"device": "cuda", "share_gpus": True, "nproc": 1}
DEVICE_FLAGS = GPU_FLAGS if ON_GPU else {"device": "cpu"}
# Delayed streams and poisoned gather buffers expose a missing wait. Only CPU ranks have them.
STRESS = None if ON_GPU else 7
TIMEOUT_S = 300
MIB = 1 << 20
REJECTED_KERNEL = re.compile("a slower equivalent runs instead|the experts cannot use")

TP = "tensor_parallel.autotp_size"
SP = "sequence_parallel_size"
STAGE_3_LIVE = "zero_optimization.stage3_max_live_parameters"
SIXTEEN_BITS = {"bf16.bf16_optimizer_states": True, "bf16.bf16_master_weights_and_grads": True}


MACHINE_LIMIT = "not on this machine: "


def machine_limit(reason):
    """The reason for a skip that the hardware, the user's privileges or the kind of build explains.
    In CI any other skip is a failure, since it means that an oracle or a tool is missing."""
    return MACHINE_LIMIT + reason


def cpu_only(reason):
    return pytest.mark.skipif(ON_GPU, reason=machine_limit(reason))


_FACTS = BIN.parent / "python/zerotrain/built-with.json"
# The releases of torch and CUDA. A packed build has no such record.
BUILT_WITH = json.loads(_FACTS.read_text()) if _FACTS.exists() else None

needs_package = pytest.mark.skipif(
    not BUILT_WITH or not version("torch").startswith(BUILT_WITH["torch"]),
    reason=machine_limit("the build is for another torch") if BUILT_WITH else "no package is built",
)


def offloaded(optimizer="none", weights="none"):
    return {
        "zero_optimization.offload_optimizer.device": optimizer,
        "zero_optimization.offload_param.device": weights,
    }


def expert_parallel(size):
    return {"expert_parallel": {"enabled": True, "autoep_size": size}}


def assignments(settings):
    """The value of --set for these config keys."""
    return [f"{key}={json.dumps(value)}" for key, value in settings.items()]


def command_line(command, *arguments, **flags):
    """`max_steps=3` becomes `--max-steps 3`; True is a switch, and None or False is left out."""
    line = [BIN / "zerotrain", command, *arguments]
    if command in ("train", "eval", "generate", "chat"):
        flags = DEVICE_FLAGS | flags
    for name, value in flags.items():
        if value is None or value is False or value == []:
            continue
        line.append("--" + name.replace("_", "-"))
        if value is not True:
            line += value if isinstance(value, list) else [value]
    return [str(word) for word in line]


def run(command, *arguments, status=0, env=None, prefix=(), typed=None, **flags):
    done = subprocess.run(
        [*prefix, *command_line(command, *arguments, **flags)],
        capture_output=True,
        text=True,
        errors="replace",
        input=typed,
        timeout=TIMEOUT_S,
        env={**os.environ, **(env or {})},
    )
    assert done.returncode == status, done.stderr
    # A test must not pass on a fallback kernel, unless the test itself broke the preferred one.
    broke_one = any(name.startswith("BROKEN_") for name in env or {})
    assert broke_one or not REJECTED_KERNEL.search(done.stderr), done.stderr
    return done


def run_json(command, *arguments, **flags):
    return json.loads(run(command, *arguments, json=True, **flags).stdout)


@dataclass
class Usage:
    bytes_read: int
    peak_rss: int  # of the largest process
    page_faults: int


def usage(command, *arguments, **flags):
    """What the system counted for a command and its children."""

    def bytes_read():  # a process's count includes its children's, once it has waited for them
        return int(Path("/proc/self/io").read_text().split()[1])

    before = bytes_read()
    # Through GNU time, since a child's peak starts from that of the process that forked it.
    line = ["/usr/bin/time", "-f", "%M %R", *command_line(command, *arguments, **flags)]
    done = subprocess.run(line, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert done.returncode == 0, done.stderr
    kilobytes, faults = map(int, done.stderr.split()[-2:])
    return Usage(bytes_read() - before, kilobytes * 1024, faults)


def the_error(stderr):
    """The error message, which must be there exactly once."""
    errors = [line for line in stderr.splitlines() if line.startswith("error: ")]
    assert len(errors) == 1, stderr
    return errors[0]


def refusal(command, *arguments, status=2, **flags):
    return the_error(run(command, *arguments, status=status, **flags).stderr)


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_metrics(output):
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def read_weights(folder):
    tensors = {}
    for file in sorted(folder.glob("*.safetensors")):
        tensors |= load_file(file)
    return tensors


@dataclass
class Run:
    output: Path
    log: str

    @property
    def metrics(self):
        return read_metrics(self.output)

    @property
    def weights(self):
        return read_weights(self.output / "model") | read_weights(self.output / "adapter")

    def column(self, name):
        return [line[name] for line in self.metrics]


def train(output, config=None, **flags):
    if isinstance(config, dict):
        config = write_json(output.with_name(output.name + "-config.json"), config)
    return Run(output, run("train", output=output, config=config, **flags).stderr)
