import pytest

from onnx_autodiff.runtime.tables.roles import find_roles
from onnx_autodiff.runtime.tables.table import open_table
from onnx_autodiff.runtime.tasks.leftovers import leftover_warnings


def warnings(row, *given):
    table = open_table([row])
    return leftover_warnings(table, find_roles(table, given, numbers=False))


@pytest.mark.parametrize(
    ("row", "given", "advice"),
    [
        ({"question": "Q", "answer": "A", "label": 1}, ["text=question", "label=label"], "text_pair=answer"),
        ({"text": "T", "body": "Some more words", "label": 1}, [], "--column text_pair=body"),
        ({"system": "S", "prompt": "P", "completion": "C"}, [], "part of the `prompt`"),
        ({"anchor": "A", "positive": "P", "label": 0}, ["anchor=anchor"], "every row counts as a good"),
    ],
)
def test_unused_text_and_verdicts_are_warned_of(row, given, advice):
    (warning,) = warnings(row, *given)
    assert advice in warning


def test_sources_numbers_and_the_names_of_labels_are_not():
    assert warnings({"text": "T", "label": 1, "label_text": "lost or stolen", "source": "web", "n": 3}) == []
