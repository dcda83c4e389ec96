"""TensorBoard's events, CSV files, the printed steps and report.html."""

import csv
import html.parser
import re
import shutil

import product
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_monitors_hold_each_step_once_after_a_resume(harness, tmp_path, out):
    section = {"enabled": True, "output_path": str(tmp_path / "logs"), "job_name": "tide"}
    config = {
        "train_batch_size": 4,
        "tensorboard": section,
        "csv_monitor": section,
        "steps_per_print": 3,
    }
    flags = harness.flags(nproc=2, save_steps=4, resume="auto")
    product.train(out, config, max_steps=6, **flags)
    shutil.rmtree(out / "checkpoints" / "step-6")
    run = product.train(out, config, max_steps=10, lr=0.01, **flags)
    assert re.findall(r"^step (\d+)/", run.log, re.MULTILINE) == ["5", "6", "9", "10"]

    events = EventAccumulator(str(tmp_path / "logs" / "tide")).Reload()
    for name, metric in (("train_loss", "loss"), ("lr", "lr")):
        scalars = events.Scalars(f"Train/Samples/{name}")
        assert [scalar.step for scalar in scalars] == list(range(4, 44, 4))
        assert [scalar.value for scalar in scalars] == pytest.approx(run.column(metric))
        with (tmp_path / "logs" / "tide" / f"Train_Samples_{name}.csv").open() as table:
            rows = [(int(row["step"]), float(row[name])) for row in csv.DictReader(table)]
        assert rows == [(4 * line["step"], line[metric]) for line in run.metrics]


class Page(html.parser.HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


def test_the_report_stands_alone_and_keeps_text_as_text(harness, tmp_path, out):
    data = shutil.copy(harness.data, tmp_path / "<script>a&b.jsonl")
    product.train(out, **harness.flags(data=data, max_steps=7))
    page = Page(out / "report.html")
    assert data.name in page.text
    assert not [tag for tag, more in page.tags if tag == "script" or {"src", "href"} & set(more)]
    for topic in ("Loss", "Learning rate", "Throughput", "memory", "optimizer", "finished"):
        assert topic in page.text
    lines = [more["points"].split() for tag, more in page.tags if tag == "polyline"]
    heights = [-float(point.split(",")[1]) for point in lines[0]]
    losses = product.Run(out, "").column("loss")
    assert sorted(range(7), key=heights.__getitem__) == sorted(range(7), key=losses.__getitem__)
