import pytest


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("MatMul", "rule"),
        ("Floor", "no derivative"),
        ("ArgMax", "no float input or output"),
        ("SoftmaxCrossEntropyLoss", "function body"),
        ("Upsample", "decomposition"),
    ],
)
def test_each_operator_has_its_method(autodiff, name, method):
    (entry,) = autodiff("ops", name, "--json").json["operators"]
    assert (entry["name"], entry["method"]) == (name, method)


def test_globs_filter_in_any_letter_case(autodiff):
    listed = autodiff("ops", "reduce*").out
    assert "ReduceSum" in listed
    assert "MatMul" not in listed


def test_an_unknown_operator_gets_a_suggestion(autodiff):
    done = autodiff("ops", "Sofmax")
    assert done.status == 1
    assert "Softmax" in done.err
