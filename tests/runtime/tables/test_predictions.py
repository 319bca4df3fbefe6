import csv

import numpy as np
import pytest

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.runtime.tables.predictions import write_predictions


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+a", "-a", "@a", "\ta", "\ra", " =a"]
    rows = [*([text, -1.5] for text in formulas), ['é, "a"\n=b', np.float32(-0.1)]]
    write_predictions(tmp_path / "out.csv", ["=text", "score"], iter(rows))
    with open(tmp_path / "out.csv", newline="", encoding="utf-8") as file:
        written = list(csv.reader(file))
    assert written == [["'=text", "score"], *([f"'{x}", "-1.5"] for x in formulas), ['é, "a"\n=b', "-0.1"]]


def test_an_earlier_file_and_an_input_are_kept(tmp_path):
    def rows():
        yield ["a"]
        raise AutodiffError("bad row")

    path = tmp_path / "out.csv"
    path.write_text("earlier")
    with pytest.raises(AutodiffError, match="bad row"):
        write_predictions(path, ["text"], rows())
    with pytest.raises(AutodiffError, match="overwrite the input"):
        write_predictions(path, ["text"], [], inputs=[path])
    assert path.read_text() == "earlier"
