"""Hub names, against a local server that follows the hub's download protocol."""

import collections
import hashlib
import http.server
import os
import shutil
import subprocess
import threading
import time
from pathlib import Path

import huggingface_hub
import product
import pytest
import tiny
import torch

NAME = "some-org/tiny"
COMMIT = "0123456789abcdef0123456789abcdef01234567"
SHARD = "model-00002-of-00002.safetensors"


class Hub(http.server.ThreadingHTTPServer):
    """Weights are redirected to storage on a second port, as large files are."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.storage = None
        self.token = None
        self.signed_for_get = False
        self.tokens_seen = set()
        self.bytes_sent = collections.Counter()
        self.main = COMMIT
        self.folders = {COMMIT: folder}
        # For each method and file, how to misbehave on the next requests.
        self.mishaps = collections.defaultdict(list)
        self.times = collections.defaultdict(list)
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, headers=None):
        self.send_response(status)
        for name, value in (headers or {"Content-Length": 0}).items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_GET(self):
        hub = self.server
        revision, name = self.path.split("/", 5)[-2:]
        commit = {"main": hub.main, "refs%2Fpr%2F1": COMMIT}.get(revision, revision)
        hub.tokens_seen.add(self.headers["Authorization"])
        hub.times[self.command, name].append(time.monotonic())
        mishap = (hub.mishaps[self.command, name] or [None]).pop(0)
        if isinstance(mishap, tuple):
            return self.answer(mishap[0], {"Content-Length": 0, **mishap[1]})
        if self.command == "HEAD" and hub.signed_for_get:
            return self.answer(403)
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.refuse(401, "GatedRepo")
        if not self.path.startswith(f"/{NAME}/resolve/"):
            return self.refuse(401, "RepoNotFound")
        if commit not in hub.folders:
            return self.refuse(404, "RevisionNotFound")
        if not (hub.folders[commit] / name).exists():
            return self.refuse(404, "EntryNotFound")
        data = (hub.folders[commit] / name).read_bytes()
        etag = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        if name.endswith(".safetensors"):
            etag = hashlib.sha256(data).hexdigest()
        if hub.storage and name.endswith(".safetensors"):
            linked = {"X-Linked-Etag": f'"{etag}"', "X-Linked-Size": len(data), "Content-Length": 0}
            linked["X-Repo-Commit"] = commit
            return self.answer(302, {"Location": hub.storage.url + self.path, **linked})

        start = 0 if mishap == "no range" else int(self.headers.get("Range", "bytes=0-")[6:-1])
        headers = {
            "X-Repo-Commit": commit,
            "ETag": f'"{etag}"',
            "Content-Length": len(data) - start,
        }
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        self.answer(206 if start else 200, headers)
        if self.command == "GET":
            if mishap == "flip":
                data = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
            end = start + 1000 if mishap == "cut" else len(data)
            hub.bytes_sent[name] += self.wfile.write(data[start:end])
        return None

    def refuse(self, status, code):
        self.answer(status, {"Content-Length": 0, "X-Error-Code": code})

    do_HEAD = do_GET


class Redirecting(Handler):
    """First to the repository's new name, and then to another server."""

    def do_GET(self):
        self.server.tokens_seen.add(self.headers["Authorization"])
        renamed = self.path.replace("some-org/former", NAME)
        target = renamed if renamed != self.path else self.server.target + self.path
        self.answer(307, {"Location": target, "Content-Length": 0})

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path):
    tiny.make_model("llama").save_pretrained(tmp_path / "served", max_shard_size="150KB")
    with Hub(tmp_path / "served") as server, Hub(tmp_path / "served") as server.storage:
        server.storage.folders = server.folders
        server.env = {
            "HF_ENDPOINT": server.url,
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": "",
            "HF_HUB_OFFLINE": "",
            "HF_TOKEN": "",
            "HF_TOKEN_PATH": "",
            "HUGGING_FACE_HUB_TOKEN": "",
            "HUGGINGFACE_HUB_CACHE": "",
            "TRANSFORMERS_OFFLINE": "",
            "no_proxy": "127.0.0.1",
        }
        yield server
        server.shutdown()
        server.storage.shutdown()


def train(harness, out, env, name=NAME, **flags):
    flags |= {"model": name, "data": harness.data, "max_steps": 0, "overwrite": True}
    return product.run("train", output=out, env=env, **flags)


def test_one_download_serves_all_ranks_later_runs_and_transformers(harness, hub, tmp_path, out):
    (hub.folder / "additional_chat_templates").mkdir()
    (hub.folder / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
    hub.storage.mishaps["GET", SHARD] = ["cut"]
    train(harness, out, hub.env, nproc=3)
    train(harness, out, hub.env)
    train(harness, out, hub.env | {"HF_HUB_OFFLINE": "1"})
    files = {str(f.relative_to(hub.folder)): f.read_bytes() for f in hub.folder.rglob("*.*")}
    assert len(files) > 4
    assert hub.bytes_sent + hub.storage.bytes_sent == {n: len(d) for n, d in files.items()}
    for name, data in files.items():
        cached = huggingface_hub.try_to_load_from_cache(NAME, name, tmp_path / "home" / "hub")
        assert Path(cached).read_bytes() == data


def test_the_cache_serves_when_the_hub_cannot_be_reached(harness, hub, out):
    train(harness, out, hub.env)
    hub.shutdown()
    hub.server_close()
    assert "using the cached" in train(harness, out, hub.env).stderr


@pytest.mark.parametrize("variable", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
def test_offline_with_nothing_cached(harness, hub, out, variable):
    done = train(harness, out, hub.env | {variable: "1"}, status=2)
    assert variable in product.the_error(done.stderr)
    assert not hub.tokens_seen


def test_an_unknown_name(harness, hub, out):
    done = train(harness, out, hub.env, name="some-org/absent", nproc=2, status=2)
    assert "some-org/absent" in product.the_error(done.stderr)


def test_the_token_goes_to_the_hub_and_nowhere_else(harness, hub, out):
    hub.token = "made-up"
    assert "HF_TOKEN" in product.the_error(train(harness, out, hub.env, status=2).stderr)
    train(harness, out, hub.env | {"HF_TOKEN": hub.token})
    assert hub.storage.tokens_seen == {None}


@pytest.mark.parametrize("source", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH"])
def test_a_token_can_be_withheld(harness, hub, tmp_path, out, source):
    hub.token = "made-up"
    (tmp_path / "token").write_text("made-up\n")
    env = hub.env | {source: "~/token" if "PATH" in source else "made-up\n", "HOME": str(tmp_path)}
    done = train(harness, out, env | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "true"}, status=2)
    assert "HF_HUB_DISABLE_IMPLICIT_TOKEN" in product.the_error(done.stderr)
    assert hub.tokens_seen == {None}
    train(harness, out, env)


def test_storage_that_is_signed_for_get_alone(harness, hub, tmp_path, out):
    hub.storage.signed_for_get = True
    train(harness, out, hub.env)
    assert_cached_whole(hub, tmp_path)


def test_a_renamed_repository_and_a_mirror_that_redirects(harness, hub, tmp_path, out):
    with Hub(hub.folder) as mirror:
        mirror.RequestHandlerClass = Redirecting
        mirror.target = hub.url
        env = hub.env | {"HF_ENDPOINT": mirror.url, "HF_TOKEN": "for-the-mirror"}
        train(harness, out, env, name="some-org/former")
        mirror.shutdown()
    assert mirror.tokens_seen == {"Bearer for-the-mirror"}
    assert hub.tokens_seen == hub.storage.tokens_seen == {None}


def test_a_read_only_cache_serves_what_it_has(harness, hub, tmp_path, out):
    cache = tmp_path / "home" / "hub"
    train(harness, out, hub.env)
    # Another client would not have asked for the same files.
    shutil.rmtree(next(cache.glob("*/.no_exist")))
    script = 'mount --bind -o ro "$0" "$0" && exec "$@"'
    read_only = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, cache]
    if subprocess.run([*read_only, "true"]).returncode != 0:
        pytest.skip(product.machine_limit("this user cannot mount a folder"))
    assert "using the cached" not in train(harness, out, hub.env, prefix=read_only).stderr

    hub.main = hub.storage.main = "f" * 40
    hub.folders[hub.main] = hub.folder
    assert "using the cached" in train(harness, out, hub.env, prefix=read_only, nproc=2).stderr
    done = train(harness, out, hub.env, prefix=read_only, revision=hub.main, status=2)
    assert "Set HF_HUB_CACHE" in product.the_error(done.stderr)


def test_without_libcurl_a_download_says_what_to_install(harness, hub, tmp_path, out):
    (tmp_path / "libcurl.so.4").write_text("no library")
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    without = hub.env | {"LD_LIBRARY_PATH": paths}
    assert "install libcurl4" in product.the_error(train(harness, out, without, status=2).stderr)
    train(harness, out, hub.env)
    assert "using the cached" in train(harness, out, without).stderr


def test_from_scratch_downloads_no_weights(harness, hub, out):
    train(harness, out, hub.env, from_scratch=True)
    assert not hub.storage.bytes_sent


def assert_cached_whole(hub, tmp_path):
    for file in hub.folder.iterdir():
        cached = huggingface_hub.try_to_load_from_cache(NAME, file.name, tmp_path / "home" / "hub")
        assert Path(cached).read_bytes() == file.read_bytes()


@pytest.mark.parametrize(
    ("mishaps", "bytes_lost"),
    [
        (["cut", (503, {}), (502, {})], 0),
        (["cut"] * 7, 0),
        (["cut", "no range"], 1000),
        (["cut", (416, {})], 1000),
        (["flip"], None),
    ],
    ids=str,
)
def test_a_download_keeps_what_is_right(harness, hub, tmp_path, out, mishaps, bytes_lost):
    hub.storage.mishaps["GET", SHARD] = list(mishaps)
    hub.mishaps["GET", "config.json"] = ["flip"]
    train(harness, out, hub.env)
    assert_cached_whole(hub, tmp_path)
    size = (hub.folder / SHARD).stat().st_size
    assert hub.storage.bytes_sent[SHARD] == size + (size if bytes_lost is None else bytes_lost)


def test_a_file_that_is_always_damaged_is_never_stored(harness, hub, tmp_path, out):
    hub.storage.mishaps["GET", SHARD] = ["flip"] * 3
    assert "hash" in product.the_error(train(harness, out, hub.env, status=2).stderr)
    assert not list(tmp_path.glob(f"home/hub/*/snapshots/*/{SHARD}"))
    train(harness, out, hub.env)
    assert_cached_whole(hub, tmp_path)


def test_what_has_arrived_outlasts_a_failed_run(harness, hub, out):
    hub.storage.mishaps["GET", SHARD] = ["cut", (503, {"Retry-After": 10**6})]
    assert "503" in product.the_error(train(harness, out, hub.env, status=2).stderr)
    train(harness, out, hub.env)
    assert hub.storage.bytes_sent[SHARD] == (hub.folder / SHARD).stat().st_size


@pytest.mark.parametrize(
    ("request_", "headers"),
    [
        (("HEAD", "config.json"), {"Retry-After": 2}),
        (("GET", "generation_config.json"), {"RateLimit": '"resolvers";r=0;t=2'}),
    ],
)
def test_a_rate_limit_is_waited_out(harness, hub, out, request_, headers):
    hub.mishaps[request_] = [(429, headers)]
    train(harness, out, hub.env, nproc=2, timeout="2s")
    first, second = hub.times[request_][:2]
    assert second - first >= 2


def test_only_the_hubs_own_word_that_a_file_is_absent_is_remembered(harness, hub, tmp_path, out):
    hub.mishaps["HEAD", "generation_config.json"] = [(404, {})]
    for _ in range(2):
        train(harness, out, hub.env)
    assert_cached_whole(hub, tmp_path)
    assert len(hub.times["HEAD", "tokenizer.json"]) == 1


def test_a_refusal_is_named_and_the_cache_serves_a_gated_model(harness, hub, out):
    hub.mishaps["HEAD", "model.safetensors"] = [(403, {"X-Error-Message": "Too young"})]
    assert "403: Too young" in product.the_error(train(harness, out, hub.env, status=2).stderr)
    train(harness, out, hub.env)
    hub.token = "made-up"
    assert "using the cached" in train(harness, out, hub.env).stderr


def test_a_run_keeps_its_base_after_main_has_moved(harness, hub, tmp_path, out):
    def run(output, **flags):
        flags = {"model": NAME, "data": harness.data, "lora_rank": 2, "max_steps": 4} | flags
        return product.train(output, env=hub.env, lr=0.01, **flags)

    unbroken = run(tmp_path / "unbroken")
    run(out, max_steps=2, save_steps=2)
    product.run("consolidate", out, tmp_path / "before", env=hub.env)
    hub.main = hub.storage.main = "f" * 40
    hub.folders[hub.main] = tmp_path / "newer"
    tiny.make_model("llama", seed=1).save_pretrained(tmp_path / "newer")
    assert run(tmp_path / "on main").column("loss") != unbroken.column("loss")

    for source in (out, out / "adapter"):
        product.run("consolidate", source, tmp_path / "after", overwrite=True, env=hub.env)
        torch.testing.assert_close(
            *(product.read_weights(tmp_path / n) for n in ("before", "after"))
        )
    assert run(out, resume="auto").column("loss") == unbroken.column("loss")
    assert run(tmp_path / "named", revision="refs/pr/1").column("loss") == unbroken.column("loss")
    done = train(harness, tmp_path / "x", hub.env, revision="v9", status=2)
    assert "--revision" in product.the_error(done.stderr)
