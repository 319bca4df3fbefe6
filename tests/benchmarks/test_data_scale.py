import runpy
import sys
from pathlib import Path

from published import model_folder

SCRIPT = str(Path(__file__).parents[2] / "benchmarks/data_scale.py")


def test_a_table_is_trained_on_and_reported(tmp_path, monkeypatch, capsys):
    model = str(model_folder("encoder", tmp_path / "encoder"))
    monkeypatch.setattr(sys, "argv", [SCRIPT, model, "unused", "--rows", "50", "--pictures"])
    runpy.run_path(SCRIPT, run_name="__main__")
    assert "| 50 rows | " in capsys.readouterr().out
