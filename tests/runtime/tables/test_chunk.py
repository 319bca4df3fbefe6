import json

import pytest

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.runtime.tables.limits import MAX_ROW_SIZE
from onnx_autodiff.runtime.tables.table import open_table

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def chunk_of(*cells):
    return next(open_table({"id": range(len(cells)), "x": cells}).rows(["x"]))


def test_numbers_in_every_form():
    cells = " 1.5 ", "1.234", "-2e3", 4, 0.5, True, "False"
    assert chunk_of(*cells).floats(["x"])[:, 0].tolist() == [1.5, 1.234, -2000, 4, 0.5, 1, 0]


@pytest.mark.parametrize("cell", ["1,234", "1,234.5", "1.234,5", "12%", "nan", "inf", 10**400, None, "", [1]])
def test_a_bad_number_is_named(cell):
    with pytest.raises(AutodiffError, match=r"Row 2 .* column 'x'"):
        chunk_of("7", cell).floats(["x"])


def floats(table):
    return next(table.rows(["b", "a"])).floats(["b", "a"]).tolist()


def test_the_decimal_mark_is_settled_by_the_table(saved):
    assert floats(saved("a;b\n1,234;0,5\n-7;2\n")) == [[0.5, 1.234], [2, -7]]
    assert floats(saved("a;b\n1.234;0.5\n")) == [[0.5, 1.234]]
    for rows in "1.234;0,5", "1,5;0.5", "1.234;7", "1,234;7":
        with pytest.raises(AutodiffError, match=r"Row 2 .*mark.* column 'a'"):
            floats(saved(f"a;b\n{rows}\n"))


def test_accents_do_not_make_two_labels():
    assert chunk_of("caf\u00e9", "cafe\u0301").labels("x") == ["caf\u00e9"] * 2


def test_chats_in_every_form():
    share_gpt = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    parts = [{"role": "User", "content": [{"type": "text", "text": "Hi"}], "name": None}, CHAT[1]]
    assert chunk_of(CHAT, json.dumps(CHAT), share_gpt, parts).messages("x") == [CHAT] * 4
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "look"}]}
    assert chunk_of([call]).messages("x") == [[call | {"content": ""}]]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (str(CHAT), "not JSON"),
        ([], "list of turns"),
        (["Hi"], "turn 1"),
        ([CHAT[0], {"role": "assistant"}], "no 'content' for turn 2"),
        ([{"content": "Hi"}], "no 'role'"),
        ([{"role": "asistant", "content": "Hi"}], "role 'asistant'"),
        ([{"role": "user", "content": [{"type": "image"}]}], "other than text"),
    ],
)
def test_a_bad_chat_is_named(cell, message):
    with pytest.raises(AutodiffError, match=f"Row 2 .*{message}"):
        chunk_of(CHAT, cell).messages("x")


def test_the_limit_for_a_row_holds_in_memory():
    with pytest.raises(AutodiffError, match=r"Row 1 .* 8,388,608"):
        chunk_of("x" * (MAX_ROW_SIZE + 1)).texts("x")
