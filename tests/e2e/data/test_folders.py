"""A folder gives the records that `datasets.load_dataset` gives, or is refused with the cause."""

import bz2
import gzip
import json
import lzma
import random
import shutil
import subprocess

import letters
import product
import pytest
import yaml
from letters import marked, preview

datasets = pytest.importorskip("datasets")
pandas = pytest.importorskip("pandas")
polars = pytest.importorskip("polars")
pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

datasets.disable_progress_bars()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return letters.save(tmp_path_factory.mktemp("letters"), weights=True)


def arrow_stream(table, path):
    with pyarrow.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


WRITERS = {
    "jsonl": [
        lambda table, path: table.to_pandas().to_json(path, orient="records", lines=True),
        lambda table, path: polars.from_arrow(table).write_ndjson(path),
        lambda table, path: datasets.Dataset(table).to_json(path),
    ],
    "csv": [
        lambda table, path: table.to_pandas().to_csv(path, index=False),
        lambda table, path: polars.from_arrow(table).write_csv(path),
    ],
    "parquet": [
        lambda table, path: table.to_pandas().to_parquet(path),
        lambda table, path: polars.from_arrow(table).write_parquet(path),
        lambda table, path: datasets.Dataset(table).to_parquet(path),
        parquet.write_table,
    ],
    "arrow": [arrow_stream, lambda table, path: polars.from_arrow(table).write_ipc(path)],
    "txt": [lambda table, path: path.write_text("".join(table["text"].to_pylist()))],
}
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pyarrow.compress(data, "lz4", asbytes=True),
}


def put(folder, name, rng=None, rows=1):
    """Each record's text is its file's name. With `rng`, a random library writes it."""
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    compress = COMPRESSORS.get(path.suffix[1:])
    plain = path.with_suffix("") if compress else path
    writers = WRITERS.get(plain.suffix[1:], WRITERS["txt"])
    table = pyarrow.table({"text": pyarrow.array([name] * rows, pyarrow.string())})
    (rng.choice(writers) if rng and rows else writers[0])(table, plain)
    if compress:
        path.write_bytes(compress(plain.read_bytes()))
        plain.unlink()


def make(folder, names, configs=None):
    for name in names:
        put(folder, name)
    if configs:
        card = yaml.safe_dump({"license": "mit", "configs": configs})
        (folder / "README.md").write_text(f"---\n{card}---\n# About\n")
    return folder


def texts_in(output):
    return [text[len("<bos>⟦") : -len("<eos>⟧")] for text in marked(json.loads(output))]


def read(model, name):
    """Returns the texts that zerotrain reads from that source, and its log."""
    done = product.run("data", name, model=model, json=True, samples=10**6)
    return texts_in(done.stdout), done.stderr


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["Train.csv", "Test.csv"], "Test.csv"),
        (["a.csv", "Test/a.csv"], "Test/a.csv"),
        (["data.csv", "Validation_data.csv"], "Validation_data.csv"),
        (["split=train/0.parquet", "split=test/0.parquet"], "split=test/0.parquet"),
        (["split=train/0.csv", "split=val_1/0.csv"], "split=val_1/0.csv"),
        (["train_data/train.csv", "train_data/test.csv"], "train_data/test.csv"),
        (["test.jsonl"], "has no split train, but test"),
        (["train_sft-00000-of-00001.csv", "train_gen-00000-of-00001.csv"], "train_gen, train_sft"),
        (["train.csv", "state.csv"], "state.csv"),
        (["a.jsonl", "b.jsonl.xz"], "b.jsonl.xz is a xz file"),
    ],
)
def test_a_folder_that_mixes_splits_or_would_lose_a_file(model, tmp_path, names, cause):
    assert cause in product.refusal("data", make(tmp_path, names), model=model)


@pytest.mark.parametrize(
    "names",
    [
        ["a.csv", "config.csv", "license.csv", "state.csv"],
        ["The Test of Time.txt", "a.txt"],
        ["a.jsonl", "b.jsonl.bz2", "c.jsonl.lz4", "d.jsonl.zst"],
        ["a.txt", "b.md"],
        ["contest.csv", "latest.csv", "topic=test%20cricket/a.csv"],
    ],
)
def test_every_data_file_is_read(model, tmp_path, names):
    assert read(model, make(tmp_path, names))[0] == names


def test_what_is_not_read_is_named(model, tmp_path):
    others = ["test.jsonl", "notes.md", "more.xlsx", "__MACOSX/train.jsonl"]
    texts, log = read(model, make(tmp_path, ["train.jsonl", *others]))
    assert texts == ["train.jsonl"] and all(name in log for name in others)


def test_linked_folders_are_read_once(model, tmp_path):
    folder = make(tmp_path / "all", ["v2/a.jsonl"])
    (folder / "far").symlink_to(make(tmp_path / "far", ["b.jsonl"]))
    (folder / "latest").symlink_to("v2")
    (folder / "v2/up").symlink_to("../..")
    for name in (folder, folder / "**/*.jsonl"):
        assert read(model, name)[0] == ["b.jsonl", "v2/a.jsonl"]


def test_a_card_names_the_configs_and_splits(model, tmp_path):
    splits = [{"split": "train", "path": "en/a.csv"}, {"split": "test", "path": ["en/b*"]}]
    configs = [{"config_name": "en", "data_files": splits}, {"config_name": "de", "data_dir": "de"}]
    make(tmp_path, ["en/a.csv", "en/b.csv", "de/train.csv", "de/dev.csv"], configs)
    assert "It has en, de" in product.refusal("data", tmp_path, model=model)
    for choice, name in [(":en", "en/a"), (":en:test", "en/b"), (":de", "de/train")]:
        assert read(model, f"{tmp_path}{choice}")[0] == [f"{name}.csv"]
    (tmp_path / "README.md").write_text("---\nconfigs: &all [*all]\n---\n")
    assert "nested too deep" in product.refusal("data", tmp_path, model=model)


def test_the_splits_of_save_to_disk_stay_apart(model, tmp_path):
    names = ("train_sft", "train_gen")
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in names}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    put(tmp_path, "train_sft/cache-0.arrow")
    assert "but train_gen, train_sft" in product.refusal("data", tmp_path, model=model)
    assert read(model, f"{tmp_path}:train_sft")[0] == ["train_sft"]


def test_training_data_does_not_pass_for_held_out(model, tmp_path, out):
    named, plain = make(tmp_path / "a", ["train.csv"]), make(tmp_path / "b", ["0.csv", "1.csv"])
    for data, held_out, cause in [
        (plain, named, "has no split validation or test"),
        (plain, plain, "not held out"),
        (plain, plain / "1.csv", "not held out"),
    ]:
        flags = {"model": model, "data": data, "eval_data": held_out, "output": out}
        assert cause in product.refusal("train", **flags)
    assert "eval_loss" in product.train(out, model=model, data=named, eval_data=plain).metrics[0]


def test_partitions_are_columns(model, tmp_path):
    def saved(column, values):
        rows = {"instruction": ["Q", "R"], "output": ["A", "B"], column: values}
        pandas.DataFrame(rows).to_parquet(tmp_path / column, partition_cols=[column])
        return tmp_path / column

    assert marked(preview(model, saved("system", ["Be 100% brief/kind", None]))) == [
        "<go>system:Be 100% brief/kind<end><go>user:Q<end><go>assistant:⟦A<end>⟧",
        "<go>user:R<end><go>assistant:⟦B<end>⟧",
    ]
    assert "bad answer" in product.refusal("data", saved("label", [True, False]), model=model)


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "arrow"])
def test_an_empty_shard(model, tmp_path, kind):
    put(tmp_path, f"0.{kind}", rows=0)
    assert f"0.{kind}" in product.refusal("data", tmp_path, model=model)
    texts, log = read(model, make(tmp_path, [f"1.{kind}"]))
    assert texts == [f"1.{kind}"] and f"0.{kind}" in log


TRAINING = ["train", "training_set", "my-train", "train2", "Train"]
HELD_OUT = ["test", "dev", "val_1", "my-eval", "validation", "Test", "Validation_data", "TEST"]
PLAIN = ["data", "state", "config", "license", "latest", "contest", "größe", "part 1"]


def random_folder(rng, folder):
    """Returns the files' names, and those of them that are held out by their names."""
    kind = rng.choice(["jsonl", "jsonl", "csv", "parquet", "arrow"])
    layout = rng.choice(["{}-N", "{}/N", "sub/{}.N", "{}/sub/N", "split={}/N", "shards"])
    words = rng.choice(
        [
            rng.sample(PLAIN, 3),
            [rng.choice(TRAINING), *rng.sample(HELD_OUT, 2)],
            [*rng.sample(TRAINING, 2), rng.choice(HELD_OUT)],
            rng.sample(TRAINING + HELD_OUT + PLAIN, 2),
        ]
    )
    if layout == "shards":
        layout, words = "data/{}-0000N-of-00002", [rng.choice(["train", "train_sft"]), "test"]
    files = {}
    for word in words:
        for shard in range(rng.randint(1, 2)):
            own = kind if rng.random() < 0.95 else "csv"
            name = layout.replace("N", str(shard)).format(word) + "." + own
            if own in ("jsonl", "csv") and rng.random() < 0.3:
                name += rng.choice([".gz", ".gz", ".bz2", ".bz2", ".xz"])
            put(folder, name, rng, rows=0 if shard == 1 and rng.random() < 0.3 else 2)
            files[name] = word

    if rng.random() < 0.35:
        configs = []
        for name in rng.sample(["default", "en", "de"], rng.randint(1, 2)):
            paths = [layout.replace("N", "*").format(word) + "*" for word in rng.sample(words, 2)]
            paths = [path.replace("**", "*") for path in paths]
            splits = [{"split": "train", "path": paths[0]}, {"split": "test", "path": paths[1:]}]
            configs.append({"config_name": name, "data_files": rng.choice([splits, paths[0]])})
        make(folder, [], configs)
        return list(files), []
    return list(files), [name for name, word in files.items() if word in HELD_OUT]


def loaded_by_datasets(folder, cache):
    """The texts of the train split. None if it fails, as it does on some empty shards."""
    try:
        return sorted(datasets.load_dataset(str(folder), split="train", cache_dir=cache)["text"])
    except Exception:
        return None


CAUSES = (
    "by its name is held out",
    "has no split train",
    "name one of the configs",
    "only some of the files",
    "files of several kinds",
    "is a xz file",
)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 6))]
)
def test_random_folders_against_load_dataset(model, tmp_path, seed):
    rng = random.Random(seed)
    agreed = 0
    for number in range(40):
        folder = tmp_path / f"folder{number}"
        files, held_out = random_folder(rng, folder)
        expected = loaded_by_datasets(folder, tmp_path / "cache")
        # Only now, since `datasets` does not follow a link to a folder.
        for path in sorted(folder.iterdir()):
            if rng.random() < 0.2:
                path.symlink_to(shutil.move(path, tmp_path / f"linked{number}{path.name}"))

        line = product.command_line("data", folder, model=model, json=True, samples=10**6)
        done = subprocess.run(line, capture_output=True, text=True)
        story = (number, files, expected, done.stderr)
        if done.returncode != 0:
            assert done.returncode == 2 and any(cause in done.stderr for cause in CAUSES), story
            if "is held out" in done.stderr and expected is not None:
                assert set(expected) & set(held_out), story
            if "has no split" in done.stderr or "configs" in done.stderr:
                assert expected is None, story
            continue
        texts = sorted(texts_in(done.stdout))
        assert expected in (texts, None), story
        assert not set(texts) & set(held_out), story
        assert all(name in texts or name in done.stderr for name in files), story
        agreed += expected is not None
    assert agreed >= 10
