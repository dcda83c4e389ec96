"""Hub names, against a local server that follows the hub's download protocol."""

import collections
import hashlib
import http.server
import threading
from pathlib import Path

import huggingface_hub
import product
import pytest
import tiny

NAME = "some-org/tiny"
COMMIT = "0123456789abcdef0123456789abcdef01234567"


class Hub(http.server.ThreadingHTTPServer):
    """Weights are redirected to storage on a second port, as large files are."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.storage = None
        self.token = None
        self.tokens_seen = set()
        self.bytes_sent = collections.Counter()
        self.breaks_left = 0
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
        hub, file = self.server, self.server.folder / self.path.split("/", 5)[-1]
        hub.tokens_seen.add(self.headers["Authorization"])
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401)
        if not self.path.startswith(f"/{NAME}/resolve/") or not file.exists():
            return self.answer(404)
        data = file.read_bytes()
        etag = f'"{hashlib.sha256(data).hexdigest()}"'
        if hub.storage and file.suffix == ".safetensors":
            linked = {"X-Linked-Etag": etag, "X-Linked-Size": len(data), "Content-Length": 0}
            return self.answer(302, {"Location": hub.storage.url + self.path, **linked})

        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        headers = {"X-Repo-Commit": COMMIT, "ETag": etag, "Content-Length": len(data) - start}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        self.answer(206 if start else 200, headers)
        if self.command == "GET":
            end = start + 1000 if hub.breaks_left else len(data)
            hub.breaks_left = max(hub.breaks_left - 1, 0)
            hub.bytes_sent[str(file.relative_to(hub.folder))] += self.wfile.write(data[start:end])
        return None

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path):
    tiny.make_model("llama").save_pretrained(tmp_path / "served", max_shard_size="150KB")
    with Hub(tmp_path / "served") as server, Hub(tmp_path / "served") as server.storage:
        server.env = {
            "HF_ENDPOINT": server.url,
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": "",
            "HF_HUB_OFFLINE": "",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        }
        yield server
        server.shutdown()
        server.storage.shutdown()


def train(workshop, out, env, name=NAME, **flags):
    flags |= {"model": name, "data": workshop.data, "max_steps": 0, "overwrite": True}
    return product.run("train", output=out, env=env, **flags)


def test_one_download_serves_all_ranks_later_runs_and_transformers(workshop, hub, tmp_path, out):
    (hub.folder / "additional_chat_templates").mkdir()
    (hub.folder / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
    hub.storage.breaks_left = 2
    train(workshop, out, hub.env, nproc=3)
    train(workshop, out, hub.env)
    train(workshop, out, hub.env | {"HF_HUB_OFFLINE": "1"})
    files = {str(f.relative_to(hub.folder)): f.read_bytes() for f in hub.folder.rglob("*.*")}
    assert len(files) > 4
    assert hub.bytes_sent + hub.storage.bytes_sent == {n: len(d) for n, d in files.items()}
    for name, data in files.items():
        cached = huggingface_hub.try_to_load_from_cache(NAME, name, tmp_path / "home" / "hub")
        assert Path(cached).read_bytes() == data


def test_the_cache_serves_when_the_hub_cannot_be_reached(workshop, hub, out):
    train(workshop, out, hub.env)
    hub.shutdown()
    hub.server_close()
    assert "using the cached" in train(workshop, out, hub.env).stderr


def test_offline_with_nothing_cached(workshop, hub, out):
    done = train(workshop, out, hub.env | {"HF_HUB_OFFLINE": "1"}, status=2)
    assert "HF_HUB_OFFLINE" in product.the_error(done.stderr)
    assert not hub.tokens_seen


def test_an_unknown_name(workshop, hub, out):
    done = train(workshop, out, hub.env, name="some-org/absent", nproc=2, status=2)
    assert "some-org/absent" in product.the_error(done.stderr)


def test_the_token_goes_to_the_hub_and_nowhere_else(workshop, hub, out):
    hub.token = "made-up"
    assert "HF_TOKEN" in product.the_error(train(workshop, out, hub.env, status=2).stderr)
    train(workshop, out, hub.env | {"HF_TOKEN": hub.token})
    assert hub.storage.tokens_seen == {None}


def test_from_scratch_downloads_no_weights(workshop, hub, out):
    train(workshop, out, hub.env, from_scratch=True)
    assert not hub.storage.bytes_sent
