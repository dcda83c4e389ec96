"""How the time of `zerotrain data` grows with a dataset's columns, shards and files.

It prints CPU seconds, the least of three runs.
"""

import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import datasets
import pyarrow
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
from harness import ZEROTRAIN, print_table

MODEL = {"model_type": "gpt2", "vocab_size": 100, "n_positions": 64}
IDS = [5, 6, 7]
ROWS = 100


def wide(name: str, write: Callable[[pyarrow.Table, Path], object]) -> Callable[[Path, int], Path]:
    def save(folder: Path, count: int) -> Path:
        columns = {f"column{n}": ["x"] * ROWS for n in range(count)}
        write(pyarrow.table(columns | {"input_ids": [json.dumps(IDS)] * ROWS}), folder / name)
        return folder / name

    return save


def write_jsonl(table: pyarrow.Table, path: Path) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))


def shards(folder: Path, count: int) -> Path:
    """Writes shards as save_to_disk does, which itself takes minutes for so many."""
    datasets.Dataset.from_dict({"input_ids": [IDS]}).save_to_disk(folder)
    (first,) = folder.glob("*.arrow")
    names = [f"data-{n:05}-of-{count:05}.arrow" for n in range(count)]
    shard = first.read_bytes()
    first.unlink()
    for name in names:
        (folder / name).write_bytes(shard)
    state = json.loads((folder / "state.json").read_text())
    state["_data_files"] = [{"filename": name} for name in names]
    (folder / "state.json").write_text(json.dumps(state))
    return folder


def files(folder: Path, count: int) -> Path:
    for n in range(count):
        (folder / f"train-{n}.jsonl").write_text(json.dumps({"input_ids": IDS}))
    return folder


def files_in_a_card(folder: Path, count: int) -> Path:
    paths = json.dumps([f"train-{n}.jsonl" for n in range(count)])
    card = f"---\nconfigs:\n- config_name: default\n  data_files: {paths}\n---\n"
    (folder / "README.md").write_text(card)
    return files(folder, count)


CASES = {
    "Columns in CSV": wide("d.csv", pyarrow.csv.write_csv),
    "Columns in JSON Lines": wide("d.jsonl", write_jsonl),
    "Columns in Parquet": wide("d.parquet", pyarrow.parquet.write_table),
    "Columns in Arrow": wide("d.arrow", pyarrow.feather.write_feather),
    "Shards of save_to_disk": shards,
    "Files": files,
    "Files that a card lists": files_in_a_card,
}


def cpu_seconds(data: Path, model: Path) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    line = [ZEROTRAIN, "data", data, "--model", model, "--data-cache", model / "cache"]
    subprocess.run(list(map(str, line)), check=True, capture_output=True)
    for entry in (model / "cache").iterdir():
        entry.unlink()
    return float(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)


def main() -> None:
    datasets.disable_progress_bars()
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    rows = []
    for label, save in CASES.items():
        seconds = []
        for size in (1, count, 10 * count):
            with tempfile.TemporaryDirectory() as model, tempfile.TemporaryDirectory() as folder:
                Path(model, "config.json").write_text(json.dumps(MODEL))
                data = save(Path(folder), size)
                seconds.append(min(cpu_seconds(data, Path(model)) for _ in range(3)))
        idle, few, many = seconds
        rows.append(
            [label, *(f"{s:.2f} s" for s in seconds), f"{(many - idle) / (few - idle):.1f}"]
        )
    print_table(["", "1", f"{count:,}", f"{10 * count:,}", "Growth beyond the first"], rows)


if __name__ == "__main__":
    main()
