"""Datasets from a local server that follows the hub's API, as huggingface_hub confirms."""

import hashlib
import http.server
import json
import threading
import urllib.parse

import huggingface_hub
import letters
import product
import pytest

NAME = "some-org/texts"
COMMIT = "89abcdef0123456789abcdef0123456789abcdef"
PAGE = 2
CARD = {
    "configs": [
        {
            "config_name": "en",
            "default": True,
            "data_files": [
                {"split": "train", "path": "en/train-*"},
                {"split": "test", "path": "en/held out.jsonl"},
            ],
        },
        {"config_name": "de", "data_files": "de/**"},
    ]
}
FILES = ["README.md", "de/x/a.jsonl", "en/held out.jsonl", "en/train-0.jsonl", "en/train-1.jsonl"]


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub = self.server
        url = urllib.parse.urlsplit(self.path)
        api = f"/api/datasets/{NAME}"
        if url.path == api or url.path.startswith(f"{api}/revision/"):
            commit = COMMIT if url.path.endswith(COMMIT) else hub.newest
            return self.answer(
                json.dumps({"id": NAME, "sha": commit, "cardData": hub.card}).encode()
            )
        if url.path.startswith(f"{api}/tree/"):
            first = int(urllib.parse.parse_qs(url.query).get("cursor", [0])[0])
            page = [
                {"type": "file", "path": name, "size": 1, "oid": "0"}
                for name in hub.files[first : first + PAGE]
            ]
            following = f'<{hub.url}{url.path}?recursive=true&cursor={first + PAGE}>; rel="next"'
            links = {"Link": following} if first + PAGE < len(hub.files) else {}
            return self.answer(json.dumps(page).encode(), **links)
        name = urllib.parse.unquote(url.path).split("/", 6)[-1]
        if not url.path.startswith(f"/datasets/{NAME}/resolve/") or name not in hub.files:
            return self.answer(b"", 401, X_Error_Code="RepoNotFound")
        hub.downloads += [name] * (self.command == "GET")
        commit = COMMIT if COMMIT in url.path else hub.newest
        data = json.dumps({"text": name if commit == COMMIT else f"{name}, revised"}).encode()
        etag = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        return self.answer(data, X_Repo_Commit=commit, ETag=f'"{etag}"')

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.card, server.files, server.downloads = CARD, FILES, []
        server.newest = COMMIT
        server.env = {
            "HF_ENDPOINT": server.url,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return letters.save(tmp_path_factory.mktemp("letters"), weights=True)


def files_read(model, name, env):
    return [
        text[len("<bos>⟦") : -len("<eos>⟧")]
        for text in letters.marked(letters.preview(model, name, env=env))
    ]


@pytest.mark.parametrize(
    ("choice", "files"),
    [("", FILES[3:]), (":de", FILES[1:2]), (":test", FILES[2:3]), (":en:test", FILES[2:3])],
)
def test_the_card_names_the_files(hub, model, choice, files):
    assert files_read(model, NAME + choice, hub.env) == files
    assert files_read(model, NAME + choice, hub.env | {"HF_HUB_OFFLINE": "1"}) == files
    assert hub.downloads == files


def test_the_hubs_own_client_agrees(hub, model, tmp_path):
    client = huggingface_hub.HfApi(endpoint=hub.url, token=False)
    assert client.list_repo_files(NAME, repo_type="dataset") == FILES
    assert client.dataset_info(NAME).card_data["configs"] == CARD["configs"]
    files_read(model, NAME, hub.env)
    cached = huggingface_hub.try_to_load_from_cache(
        NAME, FILES[3], tmp_path / "cache", repo_type="dataset"
    )
    assert cached.endswith(f"{COMMIT}/{FILES[3]}")


def test_without_a_card_the_names_tell_the_splits(hub, model, out):
    hub.card, hub.files = (
        None,
        ["data/test-00000-of-00001.jsonl", "data/train-00000-of-00001.jsonl"],
    )
    run = product.train(out, model=model, data=NAME, eval_data=NAME, nproc=2, env=hub.env)
    assert hub.downloads == hub.files[::-1] and "eval_loss" in run.metrics[0]


def test_a_resume_reads_the_commit_that_the_run_began_with(hub, model, tmp_path, out):
    flags = {"model": model, "data": NAME, "save_steps": 1, "resume": "auto", "env": hub.env}
    product.train(out, max_steps=1, **flags)
    hub.newest = COMMIT[::-1]
    flags["env"] = hub.env | {"HF_HUB_CACHE": str(tmp_path / "other-cache")}
    product.train(out, max_steps=2, **flags)
    first, second, third = product.train(out, max_steps=3, restart_data=True, **flags).metrics
    assert first["tokens"] == second["tokens"] == third["tokens"] - len(", revised")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (NAME + ":dev", "has no split dev, but test, train"),
        (NAME + ":fr:train", "It has en, de"),
        ("some-org/other", "no such dataset"),
    ],
)
def test_what_is_not_there(hub, model, name, cause):
    assert cause in product.refusal("data", name, model=model, env=hub.env)
