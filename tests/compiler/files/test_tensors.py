import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.load import load_model

WEIGHT = np.arange(400, dtype=np.float32)


@pytest.fixture
def path(tmp_path, monkeypatch):
    """A relative path to a model whose weight is in w.bin."""
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 18]> g () => (float[400] y) { y = Neg(w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    onnx.save(model, "models/m.onnx", save_as_external_data=True, location="w.bin")
    return Path("models/m.onnx")


def weight(path):
    return load_model(path).model.graph.initializers["w"].const_value


def set_entry(path, key, value):
    model = onnx.load(path, load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = value
    path.write_bytes(model.SerializeToString())


def test_external_data_is_listed_and_stays_on_disk(path, monkeypatch):
    source = load_model(path)
    assert (source.files, source.external) == ([path, Path("models/w.bin")], True)
    tensor = weight(path)
    monkeypatch.chdir("models")
    assert isinstance(tensor, ir.ExternalTensor)
    assert np.array_equal(tensor.numpy(), WEIGHT)


def test_a_cache_may_link_both_files_into_one_other_folder(path):
    Path("blobs").mkdir()
    for blob, file in ("blobs/1", path), ("blobs/2", path.with_name("w.bin")):
        file.rename(blob)
        file.symlink_to(f"../{blob}")
    assert np.array_equal(weight(path).numpy(), WEIGHT)
    assert load_model(path).files == [path, path.with_name("w.bin")]


def test_the_hubs_cache_may_share_blobs_among_repositories(path):
    snapshot = Path("cache/models--me--net/snapshots/abc")
    for blob, file in (Path("cache/blobs/aa/1"), path), (Path("cache/blobs/bb/2"), path.with_name("w.bin")):
        os.renames(file, blob)
        snapshot.mkdir(parents=True, exist_ok=True)
        (snapshot / file.name).symlink_to(blob.absolute())
    assert np.array_equal(weight(snapshot / path.name).numpy(), WEIGHT)
    Path("cache/blobs").rename("private")
    Path("cache/blobs").symlink_to("../private")
    with pytest.raises(AutodiffError, match="outside the model's folder"):
        load_model(snapshot / path.name)


def test_a_linked_model_finds_the_data_beside_its_target(path):
    Path("latest.onnx").symlink_to(path)
    assert np.array_equal(weight("latest.onnx").numpy(), WEIGHT)


def test_hard_linked_data_is_read(path):
    os.link("models/w.bin", "backup.bin")
    assert np.array_equal(weight(path).numpy(), WEIGHT)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_data_outside_the_folder_is_refused(path, way):
    outside = Path("models/w.bin").rename("w.bin").resolve()
    Path("models/link").symlink_to(outside)
    set_entry(path, "location", {"relative": "../w.bin", "absolute": str(outside), "link": "link"}[way])
    with pytest.raises(AutodiffError, match="outside the model's folder"):
        load_model(path)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("location", "other.bin", r"other\.bin.* is missing"),
        ("location", "w\0.bin", "is missing"),
        ("offset", "4", r"w\.bin.* is too short"),
        ("offset", "-4", "offset '-4'"),
        ("length", "8", "its shape needs 1600"),
    ],
)
def test_bad_external_data_is_refused(path, key, value, cause):
    set_entry(path, key, value)
    with pytest.raises(AutodiffError, match=cause):
        load_model(path)


def test_a_proto_cannot_say_where_its_data_is(path):
    with pytest.raises(AutodiffError, match="Pass the model's path"):
        load_model(onnx.load(path, load_external_data=False))
