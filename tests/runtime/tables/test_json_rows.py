import json

import pytest

from onnx_autodiff.compiler.errors import AutodiffError

LABELS = [3, "3", 3.0, True, " 007 ", "2020-01-02", 2**70]
TYPED = ["3", "3", "3", "true", "007", "2020-01-02", str(2**70)]


@pytest.mark.parametrize("form", ["lines.jsonl", "lines.json", "list.json"])
def test_labels_are_text(saved, labelled, form):
    rows = [{"text": " é", "label": label} for label in LABELS]
    text = json.dumps(rows, indent=1) if form == "list.json" else "\r\n".join(map(json.dumps, rows))
    assert labelled(saved("\ufeff" + text, form)) == [(i, " é", x) for i, x in enumerate(TYPED, 1)]


def test_rows_are_lines_and_keys_may_come_late(saved, labelled):
    table = saved('\n{"text": "a", "label": 1}\n{}\n{"label": 2, "text": "b", "note": 0}\n', "data.NDJSON")
    assert table.columns == ["text", "label", "note"]
    assert labelled(table) == [(2, "a", "1"), (4, "b", "2")]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ('{"text": "b",', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('["b", 2]', "not a JSON object"),
        ('{"text": "b", "label": 1, "label": 2}', "'label' occurs twice"),
        ('{"text": "b"}', "nothing in the column 'label'"),
        ('{"text": "b", "label": [1, 2]}', "list .* column 'label'"),
        ('{"text": "\\ud83d", "label": 1}', "surrogate"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_row_is_named(saved, labelled, bad, message):
    with pytest.raises(AutodiffError, match=f"Row 2 .*{message}"):
        labelled(saved(f'{{"text": "a", "label": 1}}\n{bad}\n', "data.jsonl"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"text": {"0": "a"}, "label": {"0": 1}}', 'not rows.*orient="records"'),
        ('[{"text": "a", "label": 1}, {"text": ', "not valid JSON"),
        ("[]", "empty"),
    ],
)
def test_json_that_is_no_list_of_rows(saved, text, message):
    with pytest.raises(AutodiffError, match=message):
        saved(text, "data.json")
