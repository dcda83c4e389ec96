"""Jobs on two hosts, each started by its own command."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import oracle
import product
import pytest
import tiny
from jobs import is_alive, wait_until
from matrix import quick_ones_of
from namespaces import ip


def last_errors(jobs, status=1):
    statuses, logs = zip(*(job.finish() for job in jobs), strict=True)
    assert set(statuses) == {status}, logs
    return [product.the_error(log) for log in logs]


def test_two_hosts_train_as_one_host_does(harness, hosts, tmp_path, out):
    alone = harness.check(tmp_path / "alone", nproc=3)
    config = alone.output / "config.json"
    jobs = [hosts.start(index, out, config=config, nproc=2 - index) for index in (1, 0)]
    assert [job.finish()[0] for job in jobs] == [0, 0]
    together = oracle.trajectory_of(product.Run(out, ""))
    oracle.assert_matches(together, harness.reference("llama", oracle.Recipe()))
    assert together.losses == pytest.approx(alone.column("loss"), rel=1e-5)


@product.cpu_only("NCCL would not use the cable")
@pytest.mark.parametrize("kind", quick_ones_of(["gathers", "offload", "nf4"], quick=["gathers"]))
def test_eight_recomputed_micro_batches_send_what_one_does(hosts, tmp_path, kind):
    sizes = {"intermediate_size": 4096, "max_position_embeddings": 256}
    tiny.make_model("llama-64", **sizes).save_pretrained(tmp_path / "model")
    data = product.write_jsonl(tmp_path / "data.jsonl", [{"input_ids": [5] * 256}] * 48)
    settings = {"zero_optimization.stage": 3}
    settings |= product.offloaded("cpu", "cpu") if kind == "offload" else {}
    flags = {"model": tmp_path / "model", "data": data, "seq_len": 256, "recompute": True}
    flags |= {"device": "cpu", "dtype": "fp32", "nproc": 1, "no_export": True}
    flags |= {"set": [f"{key}={value}" for key, value in settings.items()]}
    flags |= {"lora_rank": 4, "quantize_base": "nf4"} if kind == "nf4" else {}
    for_two = product.run_json("plan", nnodes=2, micro_batch=2, pass_tokens=0, **flags)

    def sent(grad_accum, steps):
        before = hosts.bytes_on_the_cable()
        options = {"grad_accum": grad_accum, "max_steps": steps, **flags}
        options["gpu_memory"] = for_two["device_bytes"] - 1
        jobs = [hosts.start(i, tmp_path / f"{grad_accum}-{steps}", **options) for i in range(2)]
        assert [job.finish()[0] for job in jobs] == [0, 0]
        return hosts.bytes_on_the_cable() - before

    assert sent(8, 3) - sent(8, 1) <= 1.1 * (sent(1, 3) - sent(1, 1))


@product.cpu_only("NCCL would not use the cable")
def test_shards_within_a_host_send_less_as_planned(harness, hosts, tmp_path):
    sizes = {"hidden_size": 180, "intermediate_size": 512, "num_hidden_layers": 24}
    tiny.make_model("llama", **sizes).save_pretrained(tmp_path / "model")
    flags = {"model": tmp_path / "model", "data": harness.data, "nproc": 2, "no_export": True}
    flags |= {"device": "cpu", "dtype": "fp32", "seq_len": 40, "grad_accum": 2}

    def sent(shard_size, steps):
        before = hosts.bytes_on_the_cable()
        output = tmp_path / f"{shard_size}-{steps}"
        options = {"shard_size": shard_size, "max_steps": steps, **flags}
        jobs = [hosts.start(index, output, **options) for index in range(2)]
        assert [job.finish()[0] for job in jobs] == [0, 0]
        return hosts.bytes_on_the_cable() - before

    counted = {size: (sent(size, 4) - sent(size, 1)) / 3 for size in (4, 2)}
    assert counted[2] < counted[4] / 2
    for size, count in counted.items():
        planned = product.run_json("plan", nnodes=2, shard_size=size, **flags)["step"]
        print(size, count, planned)
        assert planned["between_hosts_bytes"] == pytest.approx(count, rel=0.1)


@product.cpu_only("NCCL would not use the cable")
def test_generation_sends_activations_and_not_weights(hosts, tmp_path):
    sizes = {"hidden_size": 180, "intermediate_size": 512, "num_hidden_layers": 12}
    tiny.make_model("llama", eos_token_id=None, **sizes).save_pretrained(tmp_path / "model")
    data = product.write_jsonl(tmp_path / "data.jsonl", [{"prompt_ids": [5, 6, 7]}] * 3)

    def sent(tokens):
        before, output = hosts.bytes_on_the_cable(), tmp_path / f"{tokens}.jsonl"
        flags = {"model": tmp_path / "model", "data": data, "max_new_tokens": tokens, "nproc": 1}
        jobs = [hosts.start(index, output, command="generate", **flags) for index in range(2)]
        assert [job.finish()[0] for job in jobs] == [0, 0]
        assert len(json.loads(output.read_text().splitlines()[2])["logprobs"]) == tokens
        return hosts.bytes_on_the_cable() - before

    weights = sum(tensor.nbytes for tensor in product.read_weights(tmp_path / "model").values())
    assert sent(64) - sent(4) < weights / 10


@product.cpu_only("NCCL would not use the cable")
def test_tokens_that_travel_to_their_experts_send_an_eighth(hosts, tmp_path):
    sizes = {"num_experts": 64, "moe_intermediate_size": 128, "mlp_only_layers": []}
    tiny.make_model("qwen3-moe", **sizes).save_pretrained(tmp_path / "model")
    data = product.write_jsonl(tmp_path / "data.jsonl", [{"input_ids": list(range(32))}] * 8)

    def sent(size, steps):
        before = hosts.bytes_on_the_cable()
        flags = {"model": tmp_path / "model", "data": data, "max_steps": steps, "nproc": 1}
        flags |= {"set": product.assignments(product.expert_parallel(size)), "no_export": True}
        jobs = [hosts.start(index, tmp_path / f"{size}-{steps}", **flags) for index in range(2)]
        assert [job.finish()[0] for job in jobs] == [0, 0]
        return hosts.bytes_on_the_cable() - before

    gathered, divided = (sent(size, 3) - sent(size, 1) for size in (1, 2))
    print(gathered, divided)
    assert divided < gathered / 8


@pytest.mark.parametrize("master", ["10.99.0.1", "first.test"])
def test_the_store_listens_only_towards_the_other_hosts(harness, hosts, out, master):
    """As on Debian, the first host's name means loopback there."""
    for name, address in zip(hosts.names, ("127.0.1.1", "10.99.0.1"), strict=True):
        folder = Path("/etc/netns") / name  # which `ip netns exec` mounts over /etc
        folder.mkdir(parents=True)
        hosts.stack.callback(shutil.rmtree, folder)
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{address} first.test\n")
    hosts.running(out, master_addr=master, **harness.flags(max_steps=10**6))
    line = ["ip", "netns", "exec", hosts.names[0], "ss", "-Hltn", "sport = :29500"]
    assert subprocess.check_output(line, text=True).split()[3::5] == ["10.99.0.1:29500"]


def test_an_output_that_the_hosts_do_not_share(harness, hosts, tmp_path):
    homes = [tmp_path / "first", tmp_path / "second"]
    for home in homes:
        home.mkdir()
    jobs = [hosts.start(i, "runs/out", cwd=home, **harness.flags()) for i, home in enumerate(homes)]
    assert all("not shared" in error for error in last_errors(jobs, status=2))
    assert not any(path for home in homes for path in home.iterdir())


def test_data_that_differs_between_the_hosts(harness, hosts, tmp_path, out):
    other = product.write_jsonl(tmp_path / "other.jsonl", harness.samples[::-1])
    jobs = [
        hosts.start(0, out, **harness.flags()),
        hosts.start(1, out, **harness.flags(data=other)),
    ]
    assert all("--data" in error for error in last_errors(jobs, status=2))


@pytest.mark.parametrize("present", [0, 1])
def test_a_host_that_never_comes(harness, hosts, out, present):
    (error,) = last_errors([hosts.start(present, out, **harness.flags(join_timeout="2s"))])
    assert re.search(f"rank {1 - present} did not arrive.*No step ran", error)


def test_a_cut_link_ends_both_sides(harness, hosts, out):
    jobs, ranks = hosts.running(out, **harness.flags(max_steps=10**6, nproc=2))
    ip("-n", hosts.names[1], "link", "set", "cable", "down")
    wait_until(lambda: all(job.process.poll() is not None for job in jobs), seconds=15)
    assert all("network is cut" in error for error in last_errors(jobs))
    assert not any(map(is_alive, ranks))


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_launcher_ends_both_sides(harness, hosts, out, victim):
    jobs, ranks = hosts.running(out, **harness.flags(max_steps=10**6, nproc=2))
    jobs[victim].process.kill()
    wait_until(lambda: not any(map(is_alive, ranks)), seconds=10)
    assert "launcher" in last_errors([jobs[1 - victim]])[0]
    assert "launcher" in jobs[victim].finish()[1].splitlines()[-1]


def test_both_restart_when_a_rank_of_one_dies(harness, hosts, out):
    jobs, ranks = hosts.running(
        out, **harness.flags(max_steps=60, save_steps=2, keep_last=1, max_restarts=1)
    )
    ranks[1].kill()
    for job in jobs:
        status, log = job.finish()
        assert status == 0 and "rank 1 on" in log, log
    assert [line["step"] for line in product.read_metrics(out)] == list(range(1, 61))


def test_a_second_job_at_the_default_port_leaves_the_first_running(harness, hosts, tmp_path, out):
    (first, _), _ = hosts.running(out, **harness.flags(max_steps=10**6))
    second = [hosts.start(index, tmp_path / "second", **harness.flags()) for index in range(2)]
    assert [job.finish()[0] for job in second] == [1, 2]
    first.wait_for_step(first.steps_logged() + 200)
