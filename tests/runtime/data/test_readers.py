import os
import tracemalloc

import numpy as np
import onnx_ir as ir
import pytest
from safetensors.numpy import save_file

from onnx_autodiff import AutodiffError
from onnx_autodiff.runtime.checkpoints.file import FILE_NAME, read_record, read_state, write_checkpoint
from onnx_autodiff.runtime.data.readers import open_arrays, read_arrays
from onnx_autodiff.runtime.data.stored import FileChanged, take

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


@pytest.fixture
def _all_large(monkeypatch):
    monkeypatch.setattr("onnx_autodiff.runtime.data.readers.IN_MEMORY_BYTES", 0)
    monkeypatch.setattr("onnx_autodiff.runtime.data.readers.CHUNK_BYTES", 2**14)
    monkeypatch.setattr("onnx_autodiff.runtime.data.stored.CHUNK_BYTES", 2**14)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_read(tmp_path, name):
    FORMATS[name](tmp_path / name, ARRAYS)
    found = read_arrays(tmp_path / name)
    assert found.keys() == ARRAYS.keys()
    for key, array in ARRAYS.items():
        np.testing.assert_array_equal(found[key], array, strict=True)


@pytest.mark.usefixtures("_all_large")
@pytest.mark.parametrize(("name", "order"), [*((name, "C") for name in FORMATS), ("data.npz", "F")])
def test_large_arrays_are_read_in_pieces(tmp_path, name, order):
    x = np.arange(2.0**18).reshape(64, 64, 64).copy(order)
    FORMATS[name](tmp_path / name, {"x": x})
    tracemalloc.start()
    found, rows = open_arrays(tmp_path / name)["x"], np.array([7, 8, 63, 0, 7])
    pieces, highest = [take(found, rows, axis) for axis in (0, 1)], np.max(found)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_equal([*pieces, highest], [x[rows], x[:, rows], x.max()])
    assert peak < x.nbytes / 2


@pytest.mark.usefixtures("_all_large")
@pytest.mark.parametrize("rows", [1, 3], ids=["shorter", "as long"])
@pytest.mark.parametrize("name", ["data.npz", "data.safetensors", "folder"])
def test_a_file_that_is_written_while_it_is_open_is_an_error(tmp_path, name, rows):
    file, other = (
        tmp_path / x / "x.npy" if name == "folder" else tmp_path / x for x in (name, f"new.{name}")
    )
    FORMATS[name](tmp_path / name, {"x": ARRAYS["x"]})
    FORMATS[name](tmp_path / f"new.{name}", {"x": -ARRAYS["x"][:rows]})
    os.utime(file, (0, 0))
    found = open_arrays(tmp_path / name)["x"]
    file.write_bytes(other.read_bytes())
    with pytest.raises(FileChanged, match=f"{file.name}' was changed"):
        take(found, np.array([2]), 0)


@pytest.mark.parametrize("name", ["data.npz", "packed.npz"])
def test_a_flipped_bit_fails_the_crc(tmp_path, name):
    FORMATS[name](tmp_path / name, {"x": np.random.default_rng(0).integers(0, 256, 10**5, np.uint8)})
    content = bytearray((tmp_path / name).read_bytes())
    content[50_000] ^= 1
    (tmp_path / name).write_bytes(content)
    with pytest.raises(AutodiffError, match="CRC"):
        open_arrays(tmp_path / name)


@pytest.mark.parametrize("name", ["data.safetensors", "DATA.SafeTensors", "no suffix"])
def test_a_safetensors_file_may_begin_like_a_zip_archive(tmp_path, name):
    header = b'{"x":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}}'.ljust(int.from_bytes(b"PK", "little"))
    (tmp_path / name).write_bytes(len(header).to_bytes(8, "little") + header + bytes([4, 2]))
    assert read_arrays(tmp_path / name)["x"].tolist() == [4, 2]


def test_the_suffix_chooses_the_reader_in_any_case(tmp_path):
    np.savez(tmp_path / "data.npz", **ARRAYS)
    assert read_arrays((tmp_path / "data.npz").rename(tmp_path / "upper.NPZ")).keys() == ARRAYS.keys()
    with pytest.raises(AutodiffError, match="suffix of its format"):
        read_arrays((tmp_path / "upper.NPZ").rename(tmp_path / "data.safetensors"))
    np.save(tmp_path / "x.npy", ARRAYS["x"])
    (tmp_path / "x.npy").rename(tmp_path / "y.NPY")
    assert list(read_arrays(tmp_path)) == ["y"]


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
    np.testing.assert_equal(dict(read_state(tmp_path)), ARRAYS)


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
