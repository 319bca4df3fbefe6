import os
import tempfile

import duckdb
import numpy as np
import pytest

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.runtime.tables import limits
from onnx_autodiff.runtime.tables.database import connect
from onnx_autodiff.runtime.tables.table import is_table, open_table

COLUMNS = {"text": ["a", None, "c"], "label": [3.0, float("nan"), 4.0]}
ROWS = [(1, "a", "3"), (3, "c", "4")]
CHATS = [[{"role": "user", "content": "Hi"}], [{"role": "tool", "content": "4", "name": "add"}]]


def parquet(path, query, metadata=""):
    with duckdb.connect() as database:
        database.execute(f"COPY ({query}) TO '{path.with_name('new')}' (FORMAT parquet{metadata})").fetchall()
    return path.with_name("new").rename(path)


def test_what_is_a_table(tmp_path):
    (tmp_path / "folder.csv").mkdir()
    tables = ["a.CSV", tmp_path / "a.parquet", "a.xlsx", COLUMNS, [{"a": 1}], {"messages": CHATS}]
    others = ["a.npz", tmp_path / "folder.csv", {"x": np.ones((2, 3)), "y": [1, 2]}, {"x": [[1, 2]]}, 3]
    assert all(map(is_table, tables))
    assert not any(map(is_table, others))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a.xlsx", "Save it as CSV"),
        ("a.csv.gz", "Unpack"),
        ("missing.csv", "Cannot read 'missing.csv'"),
        ("file:///a.csv", "not a local file"),
        ({"a": [1], "b": [1, 2]}, "differ in length"),
        ({"a": "text"}, "must be a list"),
        ([{"a": 1}, 2], "Row 2"),
        ([], "empty"),
        ({"a": ["", None]}, "empty"),
        ({"b": [1]}, "no column 'a'"),
        ({str(i): [1] for i in range(limits.MAX_COLUMNS + 1)}, "20,000 columns"),
    ],
)
def test_refusals(data, message):
    with pytest.raises(AutodiffError, match=message):
        list(open_table(data).rows(["a"]))


@pytest.mark.parametrize("kind", ["csv", "json", "parquet"])
def test_a_name_is_neither_a_glob_nor_sql(tmp_path, monkeypatch, labelled, kind):
    folder, temporary = tmp_path / "label=z", tmp_path / "temp [1]"
    folder.mkdir(), temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.chdir(folder)
    names = [f"it's[1]*.{kind}", f"it's1.{kind}"]
    for name, label in zip(names, "xy", strict=True):
        if kind == "parquet":
            parquet(folder / name, f"SELECT 'a' AS text, '{label}' AS label")
        else:
            text = f"text,label\na,{label}" if kind == "csv" else f'[{{"text": "a", "label": "{label}"}}]'
            (folder / name).write_text(text)
    assert [row[1:] for row in labelled(open_table(names[0]))] == [("a", "x")]
    assert (sorted(os.listdir()), os.listdir(temporary)) == (sorted(names), [])


def test_the_database_reads_no_other_file(tmp_path):
    (tmp_path / "b.csv").write_text("a\n1\n")
    with pytest.raises(AutodiffError, match="Permission"), connect("'a.csv'", tmp_path / "a.csv") as database:
        database.execute("FROM read_csv(?)", [str(tmp_path / "b.csv")]).fetchall()


def test_chunks_are_bounded_and_can_be_read_again(saved, monkeypatch):
    table = saved("text\n" + "".join(f"{i:05}\n" for i in range(10_000)))
    assert [len(chunk) for chunk in table.rows(["text"])] == [4096, 4096, 1808]
    monkeypatch.setattr(limits, "CHUNK_CHARACTERS", 6 * 2500)
    chunks = list(table.rows(["text"]))
    assert [len(chunk) for chunk in chunks] == [2500] * 4
    assert [text for chunk in chunks for text in chunk.texts("text")] == [f"{i:05}" for i in range(10_000)]


def test_parquet_gives_class_names_and_each_turns_own_keys(tmp_path, labelled):
    note = '{"info": {"features": {"label": {"_type": "ClassLabel", "names": ["no", "yes"]}}}}'
    query = """
        FROM (VALUES ('a', 1, [{role: 'user', content: 'Hi', name: NULL}], now()), (' ', NULL, NULL, NULL),
                     ('c', 0, [{role: 'tool', content: '4', name: 'add'}], NULL)) t(text, label, chat, sent)
    """
    table = open_table(parquet(tmp_path / "a.parquet", query, f", KV_METADATA {{huggingface: '{note}'}}"))
    assert labelled(table) == [(1, "a", "yes"), (3, "c", "no")]
    assert next(table.rows(["chat", "sent"])).messages("chat") == CHATS


def test_a_damaged_parquet_file(saved):
    with pytest.raises(AutodiffError, match=r"Cannot read '.*data.parquet'"):
        saved("<html>Not found</html>", "data.parquet")


def test_columns_and_rows(labelled):
    assert labelled(open_table({"text": tuple(COLUMNS["text"]), "label": np.array(COLUMNS["label"])})) == ROWS
    rows = [{"text": "a", "label": np.int64(3)}, {}, {"label": np.float32(4), "text": np.str_("c")}]
    assert labelled(open_table(rows)) == ROWS


@pytest.mark.parametrize(
    ("library", "frame"),
    [
        ("pandas", lambda x, columns: x.DataFrame(columns).convert_dtypes().rename(index=lambda i: 9 - i)),
        ("polars", lambda x, columns: x.DataFrame(columns)),
        ("pyarrow", lambda x, columns: x.table(columns).to_reader()),
    ],
)
def test_frames(labelled, library, frame):
    module = pytest.importorskip(library)
    data = frame(module, COLUMNS)
    assert is_table(data)
    table = open_table(data)
    assert labelled(table) == labelled(table) == ROWS
    chats = open_table(frame(module, {"chat": CHATS[::-1]}))
    assert next(chats.rows(["chat"])).messages("chat") == CHATS[::-1]


def test_a_dataset_gives_its_names_in_its_own_order(labelled):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"])
    )
    data = datasets.Dataset.from_dict({"text": list("abc"), "label": [0, -1, 1]}, features)
    assert labelled(open_table(data.select([2, 0]).with_format("numpy"))) == [(1, "c", "yes"), (2, "a", "no")]
    with pytest.raises(AutodiffError, match=r"Row 2 .* no label"):
        labelled(open_table(data))
    with pytest.raises(AutodiffError, match="splits 'train'"):
        open_table(datasets.DatasetDict(train=data))
