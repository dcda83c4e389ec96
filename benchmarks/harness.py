"""What the benchmarks share: model shapes, one workload, and a way to run each contestant on it."""

import ctypes.util
import itertools
import json
import math
import os
import random
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ZEROTRAIN = Path(os.environ.get("ZEROTRAIN_BUILD_DIR", HERE.parent / "build"), "bin", "zerotrain")

GIB = 2**30

# name: (model type, vocabulary, hidden size, MLP size, layers, heads, key-value heads, tied head)
SHAPES = {
    "50m": ("llama", 32000, 512, 1408, 11, 8, 4, True),
    "smollm2-135m": ("llama", 49152, 576, 1536, 30, 9, 3, True),
    "qwen2.5-0.5b": ("qwen2", 151936, 896, 4864, 24, 14, 2, True),
    "qwen2.5-1.5b": ("qwen2", 151936, 1536, 8960, 28, 12, 2, True),
    "qwen2.5-3b": ("qwen2", 151936, 2048, 11008, 36, 16, 2, True),
    "qwen2.5-7b": ("qwen2", 152064, 3584, 18944, 28, 28, 4, False),
    "qwen3-1.7b": ("qwen3", 151936, 2048, 6144, 28, 16, 8, True),
    "qwen3-30b-a3b": ("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, False),
    "qwen3.5-27b": ("qwen3_5_text", 248320, 5120, 17408, 64, 24, 4, False),
    "llama-3.2-3b": ("llama", 128256, 3072, 8192, 28, 24, 8, True),
    "llama-3.1-8b": ("llama", 128256, 4096, 14336, 32, 32, 8, False),
    "untied-100m": ("llama", 4096, 576, 1536, 30, 9, 3, False),
    "untied-1b": ("llama", 8192, 2048, 5632, 22, 32, 4, False),
    "6b": ("llama", 64000, 4096, 11008, 32, 32, 4, False),
    "mixture": ("qwen3_moe", 37984, 512, 1536, 8, 8, 1, False),
    "hybrid": ("qwen3_5_text", 24832, 512, 1792, 16, 2, 1, False),
    "mamba": ("nemotron_h", 16384, 512, 2688, 20, 4, 1, False),
    "moe-layers": ("qwen3_moe", 32768, 2048, 6144, 2, 32, 4, False),
    "hybrid-layers": ("qwen3_5_text", 32768, 5120, 17408, 2, 24, 4, False),
    "mamba-layers": ("nemotron_h", 32768, 4096, 21504, 2, 32, 8, False),
}
A3B = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
A3B |= {"head_dim": 128, "norm_topk_prob": True}
HYBRID_27B = {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 48}
# "mixture" is Qwen3-30B-A3B at a quarter of its sizes, "hybrid" Qwen3.5-27B at a tenth, and "mamba"
# Nemotron-H-8B's first layers at an eighth, with their own head sizes. The "-layers" shapes are two
# layers at full size, with a vocabulary that is small enough not to dominate.
MORE_SETTINGS: dict[str, dict[str, Any]] = {
    "mixture": {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 192}
    | {"head_dim": 128, "norm_topk_prob": True},
    "hybrid": {"head_dim": 256, "linear_num_key_heads": 2, "linear_num_value_heads": 6},
    "mamba": {
        "hybrid_override_pattern": "M-M-M-M*-M-M-M-M-M*-",
        "mamba_num_heads": 16,
        "n_groups": 1,
    },
    "moe-layers": A3B,
    "hybrid-layers": HYBRID_27B | {"layer_types": ["linear_attention", "full_attention"]},
    "mamba-layers": {"hybrid_override_pattern": "M*"},
    "qwen3-1.7b": {"head_dim": 128},
    "qwen3-30b-a3b": A3B,
    "qwen3.5-27b": HYBRID_27B,
}


@dataclass(frozen=True)
class Workload:
    folder: str
    shape: str = "smollm2-135m"
    device: str = "cpu"
    dtype: str = "bf16"
    ranks: int = 2
    micro_batch: int = 2
    length: int = 512
    steps: int = 7
    save_steps: int = 0
    accumulation: int = 1
    median: int = 0  # of log-normal lengths up to `length`; 0 makes all of them that long
    backend: str = "auto"
    experts: str | None = None  # transformers' implementation of them
    pairs: bool = False  # for DPO: a sample is a prompt of half its length, and two answers
    state_bits: int = 32  # of the master weights and Adam's moments
    layers: int = 0  # if not 0, in place of the shape's own number
    flags: str = ""  # more of zerotrain's

    def lengths(self) -> list[list[int]]:
        """The lengths of each step's samples."""
        rng = random.Random(0)

        def draw() -> int:
            length = rng.lognormvariate(math.log(self.median), 0.8) if self.median else math.inf
            return round(min(max(length, 2), self.length))

        samples = self.ranks * self.micro_batch * self.accumulation
        return [[draw() for _ in range(samples)] for _ in range(self.steps)]

    @property
    def parameters(self) -> int:
        """The model's parameters, without norms and biases."""
        _, vocabulary, hidden, mlp_size, layers, heads, kv_heads, tied = SHAPES[self.shape]
        layer = 2 * hidden + 2 * hidden * kv_heads // heads + 3 * mlp_size
        return hidden * (layers * layer + vocabulary * (1 if tied else 2))

    @property
    def tokens_of_a_rank(self) -> int:
        """In one step, if all samples have the same length."""
        return self.micro_batch * self.accumulation * self.length

    def path(self, name: str) -> Path:
        return Path(self.folder, name)

    def config(self, stage: int) -> dict[str, Any]:
        """The one DeepSpeed config that both DeepSpeed and zerotrain are given."""
        narrow = ["bf16_master_weights_and_grads", "bf16_optimizer_states"] * (
            self.state_bits == 16
        )
        return {
            "train_micro_batch_size_per_gpu": self.micro_batch,
            "gradient_accumulation_steps": self.accumulation,
            "gradient_clipping": 1.0,
            "bf16": {"enabled": self.dtype == "bf16"} | dict.fromkeys(narrow, True),
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
            "zero_optimization": {"stage": stage},
        }

    def describe(self) -> None:
        """Writes the model's config.json, and random samples."""
        keys = ["model_type", "vocab_size", "hidden_size", "intermediate_size"]
        keys += ["num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
        keys += ["tie_word_embeddings"]
        config = dict(zip(keys, SHAPES[self.shape], strict=True))
        config |= {"max_position_embeddings": 8192} | MORE_SETTINGS.get(self.shape, {})
        if self.layers:
            config["num_hidden_layers"] = self.layers
        self.path("shape").mkdir(parents=True)
        self.path("shape/config.json").write_text(json.dumps(config))
        rng = random.Random(0)
        with self.path("data.jsonl").open("w") as data:
            for length in itertools.chain(*self.lengths()):
                ids = [rng.randrange(SHAPES[self.shape][1]) for _ in range(length)]
                record = {"input_ids": ids}
                if self.pairs:
                    prompt, answer = ids[: length // 2], ids[length // 2 :]
                    other = [
                        rng.randrange(SHAPES[self.shape][1])
                        for _ in range(rng.randint(1, 2 * len(answer)))
                    ]
                    record = {
                        "prompt_ids": prompt,
                        "chosen_ids": answer,
                        "rejected_ids": other[: self.length - len(prompt)],
                    }
                print(json.dumps(record), file=data)

    def describe_start(self) -> Path:
        """Like `describe`, but returns the folder that runs start from, which lacks its weights."""
        self.describe()
        self.path("start").mkdir()
        return self.path("shape").rename(self.path("start/model"))

    def prepare(self) -> None:
        """Writes what `describe` does, and the model with random weights."""
        self.describe()
        flags = ["--model", self.path("shape"), "--from-scratch", "--max-steps", 0]
        flags += ["--data", self.path("data.jsonl"), "--output", self.path("start")]
        flags += ["--objective", "dpo"] * self.pairs
        flags += ["--device", self.device, "--nproc", 1, "--dtype", self.dtype]
        measure([ZEROTRAIN, "train", *flags])


@dataclass(frozen=True)
class Usage:
    seconds: float
    peak_rss: int  # of the largest process


@dataclass(frozen=True)
class Result:
    usage: Usage
    # For each step: "loss", "step_time_s", "optimizer_s" and, if a save came before it,
    # "save_stall_s".
    steps: list[dict[str, float]]
    seconds_to_first_step: float  # from the launch to that step's end
    micro_batch: int


def read_metrics(output: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


class CommandFailed(SystemExit):
    """Ends the benchmark with the command's output, unless it is caught."""

    def __init__(self, command: list[Any], output: str) -> None:
        super().__init__(f"{' '.join(map(str, command))} failed:\n{output[-4000:]}")
        self.out_of_memory = "out of memory" in output


def measure(
    command: list[Any],
    env: dict[str, str] | None = None,
    deadline: float = math.inf,
    stdin: Path | None = None,
) -> Usage:
    """Runs a command. This process must stay small: a child's peak RSS starts from its parent's."""
    start = time.perf_counter()
    if deadline < math.inf:
        seconds = max(round(deadline - start), 1)
        command = ["timeout", "--foreground", "--verbose", "--kill-after=5", seconds, *command]
    with (
        Path(stdin or os.devnull).open() as lines,
        subprocess.Popen(
            list(map(str, command)),
            stdin=lines,
            env=os.environ | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process,
    ):
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, resources = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        raise CommandFailed(command, output)
    return Usage(time.perf_counter() - start, resources.ru_maxrss * 1024)


def peer_environment(workload: Workload) -> dict[str, str]:
    """Sets the peers up at their best: tcmalloc is worth 15 to 30% to them on a CPU."""
    env = {"OMP_NUM_THREADS": str(threads(workload)), "GLOO_SOCKET_IFNAME": "lo"}
    env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # for ninja
    env["PYTHONDONTWRITEBYTECODE"] = ""  # or every start may compile all of torch again
    if workload.median:  # or an H100 prefers cuDNN's attention, which builds a plan for each length
        env["TORCH_CUDNN_SDPA_DEPRIORITIZED"] = "1"
    if workload.device == "cpu":
        tcmalloc = ctypes.util.find_library("tcmalloc_minimal")
        if tcmalloc is None:
            sys.exit(
                "the peers would be slowed down without tcmalloc; install libtcmalloc-minimal4"
            )
        env |= {"DS_ACCELERATOR": "cpu", "LD_PRELOAD": tcmalloc}
    return env


def threads(workload: Workload) -> int:
    return max(len(os.sched_getaffinity(0)) // workload.ranks, 1)


def command_of(contestant: str, workload: Workload) -> tuple[list[Any], dict[str, str]]:
    """The command that trains a contestant, and what it adds to the environment."""
    if not contestant.startswith("zerotrain"):
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        launch += ["--local-addr=127.0.0.1", f"--nproc-per-node={workload.ranks}"]
        script = HERE / ("trl_peer.py" if workload.pairs else "peer.py")
        peer = [script, contestant, json.dumps(asdict(workload))]
        return [*launch, *peer], peer_environment(workload)
    config = workload.path("config.json")
    config.write_text(json.dumps(workload.config(int(contestant.split("-")[1]))))
    flags: list[Any] = ["--config", config, "--model", workload.path("start/model")]
    flags += ["--output", workload.path(contestant)]
    flags += ["--data", workload.path("data.jsonl"), "--no-shuffle", "--overwrite"]
    flags += ["--device", workload.device, "--nproc", workload.ranks]
    flags += ["--threads", threads(workload), "--seq-len", workload.length]
    flags += ["--set", "wall_clock_breakdown=true", "--peak-tflops", 1, "--no-export"]
    flags += ["--backend", workload.backend, *["--objective", "dpo"] * workload.pairs]
    if contestant.endswith("offload"):
        flags += ["--set", "zero_optimization.offload_optimizer.device=cpu"]
    if workload.save_steps:
        flags += ["--save-steps", workload.save_steps]
    return [ZEROTRAIN, "train", *flags, *workload.flags.split()], {}


def run(contestant: str, workload: Workload, deadline: float = math.inf) -> Result:
    """Trains as "zerotrain-N[-offload]", or as a peer in peer.py. Its files go under its name."""
    output = workload.path(contestant)
    metrics = output / "metrics.jsonl"
    metrics.unlink(missing_ok=True)
    (output / "config.json").unlink(missing_ok=True)
    start = time.perf_counter()
    first_step = []

    def wait_for_first_step() -> None:
        while not (metrics.exists() and metrics.stat().st_size > 0):
            time.sleep(0.02)
        first_step.append(time.perf_counter() - start)

    watcher = threading.Thread(target=wait_for_first_step, daemon=True)
    watcher.start()
    usage = measure(*command_of(contestant, workload), deadline)
    watcher.join()
    return Result(usage, read_metrics(output), first_step[0], workload.micro_batch)


def attempt(contestant: str, workload: Workload, deadline: float = math.inf) -> Result | None:
    """Like `run`, but a failure is only printed. Out of memory, it halves the micro-batch and takes
    twice as many, as a user would."""
    try:
        return run(contestant, workload, deadline)
    except CommandFailed as failure:
        if failure.out_of_memory and workload.micro_batch % 2 == 0:
            size, count = workload.micro_batch // 2, workload.accumulation * 2
            return attempt(
                contestant, replace(workload, micro_batch=size, accumulation=count), deadline
            )
        output = workload.path(contestant)
        steps = read_metrics(output) if (output / "metrics.jsonl").exists() else []
        times = [round(step["step_time_s"], 2) for step in steps]
        print(
            f"{failure}\n{contestant} failed after steps of {times} s", file=sys.stderr, flush=True
        )
        return None


def deadlines(count: int, end: float) -> Iterator[float]:
    """Gives each of `count` contestants, in turn, an equal share of the time that is left."""
    for left in range(count, 0, -1):
        now = time.perf_counter()
        yield now + (end - now) / left


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(row + [""] * (len(header) - len(row))) + " |", flush=True)
