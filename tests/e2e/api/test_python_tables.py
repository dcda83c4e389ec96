"""Data in memory gives the Python module the samples of the same records in a list."""

import sys

import letters
import product
import pytest

datasets = pytest.importorskip("datasets")
pandas = pytest.importorskip("pandas")
polars = pytest.importorskip("polars")
pyarrow = pytest.importorskip("pyarrow")

sys.path.insert(0, product.PACKAGE["PYTHONPATH"])
zerotrain = pytest.importorskip("zerotrain")

pytestmark = product.needs_package

RECORDS = [{"prompt": "When?", "completion": " Six."}, {"prompt": "Where?", "completion": " Cork."}]


@pytest.fixture(scope="module")
def loss_of(tmp_path_factory):
    model = letters.save(tmp_path_factory.mktemp("letters"), weights=True)
    flags = product.DEVICE_FLAGS | {"dtype": "fp32"}
    return lambda data, **more: zerotrain.evaluate(model=model, data=data, **flags, **more).loss


def test_tables_of_each_library(loss_of):
    shouted = [record | {"prompt": record["prompt"].upper()} for record in RECORDS]
    transformed = datasets.Dataset.from_list(shouted).with_transform(
        lambda batch: batch | {"prompt": [prompt.capitalize() for prompt in batch["prompt"]]}
    )
    with_ids = datasets.Dataset.from_list([record | {"input_ids": [5, 6]} for record in RECORDS])
    expected = loss_of(RECORDS)
    for data in (
        transformed,
        with_ids.with_format(columns=["prompt", "completion"]),
        polars.DataFrame(RECORDS),
        [polars.LazyFrame(RECORDS[:1]), pyarrow.Table.from_pylist(RECORDS[1:])],
    ):
        assert loss_of(data) == expected


def test_nested_cells_of_pandas_keep_their_values(loss_of):
    def chat(arguments):
        call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        return {"messages": [{"role": "user", "content": "When?"}, answer], "notes": {}}

    records = [chat({"x": 1}), chat({"x": 2.5}), chat({})]
    flags = {"chat_template": "chatml"}
    assert loss_of(pandas.DataFrame(records), **flags) == loss_of(records, **flags)


def test_a_missing_value_of_pandas_is_no_text(loss_of):
    with pytest.raises(zerotrain.InputError, match='"completion" is blank'):
        loss_of([*RECORDS, {"prompt": "Why?", "completion": pandas.NA}])
