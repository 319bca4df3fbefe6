import mmap

import numpy as np
import onnx_ir as ir
import pytest
from safetensors.numpy import save_file

from onnx_autodiff import AutodiffError
from onnx_autodiff.runtime.arrays import read_arrays
from onnx_autodiff.runtime.checkpoint import FILE_NAME, read_record, read_state, write_checkpoint

ARRAYS = {
    "x": np.arange(12.0).reshape(3, 4),
    "flag": np.array(True),
    "none": np.zeros((0, 2), np.int32),
}


def save_folder(path, arrays):
    path.mkdir()
    for name, array in arrays.items():
        np.save(path / name, array)


FORMATS = {
    "data.npz": lambda path, arrays: np.savez(path, **arrays),
    "packed.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "data.safetensors": lambda path, arrays: save_file(arrays, path),
    "folder": save_folder,
}


def is_mapped(array):
    return isinstance(getattr(array.base, "obj", array.base), mmap.mmap)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_read_and_mapped_unless_compressed(tmp_path, name):
    FORMATS[name](tmp_path / name, ARRAYS)
    found = read_arrays(tmp_path / name)
    assert found.keys() == ARRAYS.keys()
    for key, array in ARRAYS.items():
        np.testing.assert_array_equal(found[key], array, strict=True)
    assert is_mapped(found["x"]) == (name != "packed.npz")


def test_other_layouts_keep_their_values(tmp_path):
    np.savez(tmp_path / "a.npz", columns=np.asfortranarray(ARRAYS["x"]), swapped=ARRAYS["x"].astype(">f4"))
    save_file({"brain": ARRAYS["x"].astype(ir.DataType.BFLOAT16.numpy())}, tmp_path / "b")
    for array in (read_arrays(tmp_path / "a.npz") | read_arrays(tmp_path / "b")).values():
        np.testing.assert_array_equal(array.astype(float), ARRAYS["x"])


@pytest.mark.parametrize("name", ["data.npz", "packed.npz", "folder"])
def test_objects_are_never_unpickled(tmp_path, name):
    FORMATS[name](tmp_path / name, {"ragged": np.array([[1], [2, 3]], object)})
    with pytest.raises(AutodiffError, match="'ragged' holds Python objects"):
        read_arrays(tmp_path / name)


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_that_is_cut_short_is_explained(tmp_path, name):
    FORMATS[name](tmp_path / name, ARRAYS)
    file = tmp_path / name / "x.npy" if name == "folder" else tmp_path / name
    whole = file.read_bytes()
    for length in range(0, len(whole), 7):
        file.write_bytes(whole[:length])
        with pytest.raises(AutodiffError, match=name):
            read_arrays(tmp_path / name)


def test_a_checkpoint_is_found_in_its_folder_and_clears_a_dead_draft(tmp_path):
    (tmp_path / f".{FILE_NAME}.1.partial").write_bytes(b"cut")
    write_checkpoint(tmp_path, ARRAYS, {"step": 3})
    assert [path.name for path in tmp_path.iterdir()] == [FILE_NAME]
    assert read_record(tmp_path) == {"format": 1, "step": 3}
    np.testing.assert_equal(read_state(tmp_path), ARRAYS)


def test_a_failed_write_keeps_the_old_checkpoint(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    write_checkpoint(tmp_path, ARRAYS, {"step": 3})
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(AutodiffError, match="No space"):
        write_checkpoint(tmp_path, ARRAYS, {"step": 4})
    assert [path.name for path in tmp_path.iterdir()] == [FILE_NAME]
    assert read_record(tmp_path)["step"] == 3


def test_a_checkpoint_of_a_later_format_is_refused(tmp_path):
    write_checkpoint(tmp_path, ARRAYS, {"format": 2})
    with pytest.raises(AutodiffError, match="Upgrade"):
        read_state(tmp_path)
