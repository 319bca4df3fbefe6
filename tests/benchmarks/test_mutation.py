import importlib
from pathlib import Path

import pytest

ROW = r"elementwise: y = Div\(a, b\)"


@pytest.fixture
def mutation(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("mutation")


def test_both_contributions_of_a_rule_are_broken_and_caught(mutation, capsys):
    assert mutation.main([ROW]) == 0
    rows = capsys.readouterr().out.splitlines()[2:5]
    assert rows == [
        "| sign | 2 | 0 | 2 | 0 | 0 |",
        "| scale | 2 | 0 | 2 | 0 | 0 |",
        "| none | 1 | 0 | 0 | 0 | 1 |",
    ]


def test_a_fault_below_the_tolerance_is_reported_as_missed(mutation, monkeypatch, capsys):
    monkeypatch.setattr(mutation, "FACTORS", {"slight": 1.0003})
    assert mutation.main([ROW]) == 1
    assert "| slight | 2 | 0 | 0 | 0 | 2 |" in capsys.readouterr().out
