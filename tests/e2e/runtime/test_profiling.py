"""What a run tells about its own speed: the breakdown, the trace and `bench`."""

import collections
import json
import os

import oracle
import product
import pytest
import torch
from jobs import Background
from product import STAGE_3_LIVE, TP, offloaded
from torch.utils.flop_counter import FlopCounterMode


def traced(harness, out, **options):
    """The trace's spans, by the names of their rank and stream."""
    harness.train(out, trace=out.with_suffix(".json"), max_steps=2, **options)
    events = json.loads(out.with_suffix(".json").read_text())
    names = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    spans = collections.defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            spans[event["pid"], names[event["pid"], event["tid"]]].append(event)
    return spans


@pytest.mark.gpu
def test_the_trace_has_every_rank_and_stream(harness, out):
    spans = traced(harness, out, nproc=2, settings=offloaded("nvme", "cpu"))
    streams = (
        "compute",
        "gather",
        "reduce",
        "upload",
        "download",
        "direct copy",
        "host",
        "disk read",
        "disk write",
    )
    assert spans.keys() == {(rank, stream) for rank in (0, 1) for stream in streams}
    blocks = [span for span in spans[1, "compute"] if "ward" in span["name"]]
    one_step = [f"forward {i}" for i in range(4)] + [f"backward {i}" for i in range(4, -1, -1)]
    assert [span["name"] for span in sorted(blocks, key=lambda span: span["ts"])] == 2 * one_step
    assert all(span["dur"] > 0 for span in blocks)


def test_weights_stay_gathered_where_the_config_and_memory_allow(harness, tmp_path):
    def gathers(label, live, **flags):
        options = {"nproc": 2, "grad_accum": 3, "settings": {STAGE_3_LIVE: live}, **flags}
        return len(traced(harness, tmp_path / label, **options)[0, "gather"])

    minimal = gathers("minimal", 0)
    assert gathers("kept", 1e9) < 0.8 * minimal
    assert gathers("no-memory", 1e9, host_memory="1MiB", no_fit_check=True) == minimal


@pytest.mark.gpu
def test_the_breakdown_fits_in_the_step_and_counts_flops_as_pytorch_does(harness, tmp_path, out):
    ids = list(range(3, 63))
    data = product.write_jsonl(tmp_path / "data.jsonl", [{"input_ids": ids}] * 36)
    settings = {"wall_clock_breakdown": True, TP: 2}
    run = harness.train(out, data=data, nproc=4, max_steps=3, settings=settings, peak_tflops=0.5)
    assert "exposed communication" in run.log
    line = run.metrics[-1]
    parts = [
        line[f"{part}_s"] for part in ("compute", "exposed_communication", "optimizer", "data")
    ]
    assert min(parts) > 0
    assert sum(parts) < line["step_time_s"] or product.ON_GPU  # there, updates outlast their step

    model = oracle.load(harness.model())
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
    counts = counter.get_flop_counts()["Global"]
    causal = counts[torch.ops.aten.mm] + counts[torch.ops.aten.bmm] / 2
    assert line["mfu"] * line["step_time_s"] * 4 * 0.5e12 == pytest.approx(36 * causal, rel=0.01)


@pytest.mark.gpu
def test_bench_runs_every_layout_that_can_run(harness):
    flags = {"shape": harness.model(), "seq_len": 32, "steps": 1, **product.DEVICE_FLAGS}
    layouts = {"nproc": "1,2", "tp": [1, 2], "offload": "optimizer"}
    rows = product.run_json("bench", **flags | layouts)["results"]
    assert [(row["ranks"], row["tensor_parallel"]) for row in rows] == [(1, 1), (2, 1), (2, 2)]
    for row, samples in zip(rows, (1, 2, 1), strict=True):
        assert row["tokens_per_s"] == pytest.approx(32 * samples / row["step_time_s"])
        assert 0 < row["mfu"] < 1
    assert rows[1]["scaling"] == pytest.approx(
        rows[1]["tokens_per_s"] / rows[0]["tokens_per_s"] / 2
    )

    too_large = {"shape": "70b", "set": "zerotrain.gpu_memory=1GiB"}
    assert "does not fit" in product.run("bench", **flags | too_large).stdout
    assert "135m" in product.refusal("bench", shape="tiny")


@pytest.mark.skipif(
    product.ON_GPU or len(os.sched_getaffinity(0)) < 2,
    reason=product.machine_limit("it needs two CPU ranks with a core each"),
)
def test_cpu_ranks_keep_to_their_own_cores(harness, out):
    with Background(out, **harness.flags(nproc=2, max_steps=10**6)) as job:
        job.wait_for_step(1)
        first, second = (set(rank.cpu_affinity()) for rank in job.ranks())
    assert len(first) == len(second) == len(os.sched_getaffinity(0)) // 2
    assert not first & second


@pytest.mark.full
@product.cpu_only("it counts the host's page faults")
def test_steady_steps_take_no_page_faults(harness, tmp_path):
    data = product.write_jsonl(tmp_path / "data.jsonl", [{"input_ids": [5] * 64}] * 200)
    flags = harness.flags(
        data=data, micro_batch=100, nproc=2, overwrite=True, output=tmp_path / "o"
    )
    short, long = (product.usage("train", max_steps=n, **flags).page_faults for n in (5, 55))
    # A step's activations span 20,000 pages; start-up varies by a few hundred faults.
    assert long - short < 1000
