import gzip
import pickle

import numpy as np
import onnx
import pytest
import safetensors.numpy

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.load import load_model

MODEL = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 18]>
    g (float[2] x) => (float[2] y) <float[2] w = {2, 3}> { y = Mul(x, w) }""")


@pytest.mark.parametrize("form", ["protobuf", "onnxtxt", "textproto", "json"])
@pytest.mark.parametrize("name", ["MODEL.ONNX", "mon modèle.json", "model"])
def test_the_content_decides_the_format(tmp_path, name, form):
    onnx.save(MODEL, tmp_path / name, format=form)
    source = load_model(str(tmp_path / name))
    assert source.model.graph.initializers["w"].const_value.numpy().tolist() == [2, 3]
    assert (source.files, source.external) == ([tmp_path / name], False)


OTHER_FILES = {
    "empty": b"",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n",
    "zip": b"PK\x03\x04" + bytes(30),
    "pickle": pickle.dumps({"weight": [1.0]}),
    r"\.ort": b"\x14\0\0\0ORTM" + bytes(30),
    "safetensors": safetensors.numpy.save({"w": np.ones(2)}),
    "gzip": gzip.compress(MODEL.SerializeToString()),
    "web page": b"<!DOCTYPE html><html></html>",
    "JSON format": b'{"hidden_size": 384}',
    "protobuf's text format": b"graph { nodes {",
    "ONNX's text format": b"g (float[2] x) => (float[2] y) { y = Neg(x",
    "not an ONNX model": b"\xff\xff\0\x01",
}


@pytest.mark.parametrize("cause", OTHER_FILES)
def test_another_kind_of_file_is_named(tmp_path, monkeypatch, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").write_bytes(OTHER_FILES[cause])
    with pytest.raises(AutodiffError, match=cause):
        load_model("m.onnx")


def test_a_file_cut_at_any_byte_is_called_truncated(tmp_path):
    content = MODEL.SerializeToString()
    for length in range(1, len(content)):
        (tmp_path / "m.onnx").write_bytes(content[:length])
        with pytest.raises(AutodiffError, match="is truncated"):
            load_model(tmp_path / "m.onnx")


def test_a_path_that_is_no_file_is_refused(tmp_path):
    with pytest.raises(AutodiffError, match="No such file"):
        load_model(tmp_path / "absent.onnx")
    with pytest.raises(AutodiffError, match="is a folder"):
        load_model(tmp_path)
