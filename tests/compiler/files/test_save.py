import shutil

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

from onnx_autodiff.compiler import limits
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import to_proto, write_model

VALUES = np.arange(400, dtype=np.float32)


@pytest.fixture
def model(tmp_path):
    """Adds up VALUES held in four kinds of place, all of them external data."""
    proto = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 18, "local": 1]>
        g () => (float[20, 20] y) <bool c = {1}> {
            i = If(c) <then_branch = yes () => (float[400] r) { r = Identity(inner) },
                       else_branch = no () => (float[400] s) { s = Neg(w) }>
            f = local.F(w)  t = Sum(k, i, f)  y = Reshape(t, shape) }
        <domain: "local", opset_import: ["": 18]> F (a) => (b) { b = Add(a, k) }""")
    proto.graph.node[0].attribute[0].g.initializer.append(numpy_helper.from_array(VALUES, "inner"))
    for name, array in ("w", VALUES), ("shape", np.int64([20, 20])):
        proto.graph.initializer.append(numpy_helper.from_array(array, name))
    for body in proto.graph, proto.functions[0]:
        body.node.insert(0, helper.make_node("Constant", [], ["k"], value=numpy_helper.from_array(VALUES)))
    path = tmp_path / "source" / "m.onnx"
    path.parent.mkdir()
    onnx.save(proto, path, save_as_external_data=True, location="d", size_threshold=0, convert_attribute=True)
    return load_model(path).model


def assert_runs(source):
    assert np.array_equal(ort.InferenceSession(source).run(None, {})[0].ravel(), 4 * VALUES)


def test_a_proto_holds_all_its_tensors(model, tmp_path):
    content = to_proto(model).SerializeToString()
    shutil.rmtree(tmp_path / "source")
    assert_runs(content)


@pytest.mark.parametrize(
    ("external", "names"), [(False, ["out.json"]), (True, ["out.json", "out.json.data"])]
)
def test_the_written_files_stand_alone(model, tmp_path, external, names):
    written = write_model(model, tmp_path / "out.json", external=external)
    shutil.rmtree(tmp_path / "source")
    assert written == sorted(tmp_path.iterdir()) == [tmp_path / name for name in names]
    assert str(tmp_path).encode() not in written[0].read_bytes()
    assert_runs(written[0])


def test_shapes_stay_inline_for_inference(model, tmp_path):
    write_model(model, tmp_path / "out.onnx", external=True)
    proto = onnx.load(tmp_path / "out.onnx", load_external_data=False)
    assert [tensor.name for tensor in proto.graph.initializer if tensor.external_data] == ["w"]


def test_a_model_too_large_for_one_file_gets_a_data_file(model, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 10_000)
    assert write_model(model, tmp_path / "out.onnx", external=False)[1] == tmp_path / "out.onnx.data"


def test_a_model_too_large_without_its_weights_is_refused(model, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 100)
    with pytest.raises(AutodiffError, match="even without its initializers"):
        write_model(model, tmp_path / "out.onnx", external=True)


def test_writing_again_elsewhere_gives_the_same_bytes(model, tmp_path):
    contents = []
    for folder in tmp_path / "a", tmp_path / "b":
        folder.mkdir()
        contents.append(
            [file.read_bytes() for file in write_model(model, folder / "out.onnx", external=True)]
        )
        shutil.rmtree(folder)
    assert contents[0] == contents[1]


def test_large_weights_are_streamed_into_the_bytes_that_protobuf_would_write(model, tmp_path):
    large = ir.tensor(np.arange(2**19, dtype=np.float32), name="large", doc_string="A megabyte or two.")
    model.graph.register_initializer(ir.Value(name="large", const_value=large))
    model.graph.append(ir.node("Constant", [], {"value": large}, outputs=[ir.Value(name="again")]))
    model.metadata_props["after"] = "the graph"
    write_model(model, tmp_path / "m.onnx", external=False)
    assert (tmp_path / "m.onnx").read_bytes() == to_proto(model).SerializeToString(deterministic=True)
