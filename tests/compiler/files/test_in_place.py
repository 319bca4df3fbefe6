import gc
import weakref

import numpy as np
import onnx
import pytest
from support import normal, parse

from onnx_autodiff import AutodiffError
from onnx_autodiff.compiler.files import formats
from onnx_autodiff.compiler.files.in_place import StoredTensor
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import to_proto, write_model
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.pipeline import compile_source


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_SKIMMED_BYTES", 0)
    model = parse("g (float[N, 200] x) => (float[N, 100] y) { m = MatMul(x, w)  y = Add(m, b) }")
    nibbles = np.arange(2**18).astype(np.uint8) % 16
    tensors = {"b": normal(100), "w": normal(200, 100)}
    tensors["codes"] = nibbles.astype(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.UINT4))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in tensors.items())
    model.graph.initializer[1].doc_string = "the weight"
    onnx.save(model, path := tmp_path / "model.onnx")
    return path


def test_large_weights_stay_in_the_file_and_come_out_the_same(file, tmp_path):
    source, whole = load_model(file), load_model(onnx.load(file)).model
    tensors = dict(source.model.graph.initializers.tensor_items())
    assert [name for name, x in tensors.items() if isinstance(x, StoredTensor)] == ["w", "codes"]
    assert not source.external
    for name, tensor in whole.graph.initializers.tensor_items():
        np.testing.assert_array_equal(tensors[name].numpy(), tensor.numpy())
    assert to_proto(source.model) == to_proto(whole)
    (written,) = write_model(source.model, tmp_path / "again.onnx", external=False)
    assert onnx.load(written) == to_proto(whole)


def test_a_truncated_file_is_refused(file):
    file.write_bytes(file.read_bytes()[:50_000])
    with pytest.raises(AutodiffError, match="truncated or damaged"):
        load_model(file)


def test_a_weight_of_the_wrong_length_is_refused(file):
    model = onnx.load(file)
    model.graph.initializer[1].dims[0] = 201
    onnx.save(model, file)
    with pytest.raises(AutodiffError, match="does not match its type and its shape"):
        load_model(file)


def test_a_file_that_shrinks_in_use_is_an_error(file):
    weight = load_model(file).model.graph.initializers["w"].const_value
    file.write_bytes(b"")
    with pytest.raises(AutodiffError, match="changed while it was in use"):
        weight.numpy()


def test_nothing_keeps_a_compiled_model_alive():
    text = "g (float[N] x, float[K] z) => (float[?] y) { s = Add(x, z)  y = Sin(s) }"
    model = weakref.ref(compile_source(load_model(parse(text)), Options()).model.graph.meta)
    gc.collect()
    assert model() is None
