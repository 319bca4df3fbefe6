"""benchmarks/mutation.py on single rows of the sample table."""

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
    printed = capsys.readouterr().out
    assert "| sign | 2 | 0 | 2 | 0 | 0 | 0 |\n| scale | 2 | 0 | 2 | 0 | 0 | 0 |" in printed
    assert "1 passed, 0 inconclusive, 0 failed" in printed


def test_a_fault_that_the_check_passes_is_reported_as_missed(mutation, monkeypatch, capsys):
    monkeypatch.setattr(mutation, "FACTORS", {"slight": 1.0003})
    monkeypatch.setattr(mutation, "TOLERANCE", 1e-4)
    assert mutation.main([ROW]) == 1
    assert "| slight | 2 | 0 | 0 | 0 | 0 | 2 |" in capsys.readouterr().out


def test_an_error_that_one_random_direction_understates_is_caught(mutation, monkeypatch, capsys):
    monkeypatch.setattr(mutation, "FACTORS", {"scale": 1.1})
    assert mutation.main([r"y = MeanVarianceNormalization\(x\)"]) == 0
    assert "| 0 | 0 | 0 |\n" in capsys.readouterr().out
