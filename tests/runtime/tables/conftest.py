import pytest

from onnx_autodiff.runtime.tables.table import open_table


@pytest.fixture
def saved(tmp_path):
    """Opens a file with the given text or bytes."""

    def save(content, name="data.csv", encoding=None):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return open_table(path, encoding)

    return save


@pytest.fixture
def labelled():
    """Reads a table as (number, text, label) rows."""

    def read(table):
        chunks = table.rows(["text", "label"])
        return [
            row for x in chunks for row in zip(x.numbers, x.texts("text"), x.labels("label"), strict=True)
        ]

    return read
