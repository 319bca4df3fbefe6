import numpy as np
import onnx
import pytest
from support import normal, parse

from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.passes.adapt import copies

W = normal(5, 3)


def holding(body="y = Identity(i)", **weights):
    model = parse(f"g (int64[2] i) => (y) {{ {body} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def found(source):
    listed = copies.find_copies(load_model(source).model)
    return {copy.name: (original.name, transposed) for copy, (original, transposed) in listed.items()}


@pytest.mark.parametrize("w", [W, normal(4, 4), W.astype(np.float16)])
def test_the_original_is_the_one_with_a_real_name(w):
    assert found(holding(val_1=w.T, w=w, other=w + 1)) == {"val_1": ("w", True)}


@pytest.mark.parametrize("w", [np.zeros((5, 3)), np.ones((4, 4)), np.eye(5, 3), np.zeros((0, 3))])
def test_fresh_weights_are_no_copies(w):
    assert found(holding("y = Gather(a, i)", a=w, b=w.T, c=w)) == {}


def test_equality_counts_for_a_table_and_not_for_cloned_layers():
    assert found(holding(a=W, b=W)) == {}
    assert found(holding("y = Gather(b, i)", a=W, b=W)) == {"a": ("b", False)}


def test_external_weights_are_compared_to_the_last_entry_and_let_go(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "_TILE", 16)
    w = normal(50, 40)
    near = w.copy()
    near[49, 1] += 1
    onnx.save(holding(w=w, copy=w.T, near=near.T), tmp_path / "m.onnx", save_as_external_data=True)
    model = load_model(tmp_path / "m.onnx").model
    assert [copy.name for copy in copies.find_copies(model)] == ["copy"]
    assert all(value.const_value.raw is None for value in model.graph.initializers.values())


def test_weights_that_differ_are_never_read_in_full(monkeypatch):
    monkeypatch.delattr(copies, "_tiles")
    assert found(holding(**{f"w{n}": normal(9, 9, seed=n) for n in range(50)})) == {}
