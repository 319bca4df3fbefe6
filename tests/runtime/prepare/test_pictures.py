import shutil
import struct
import sys

import numpy as np
import pytest
from folders import companions, image_processor_folder, picture_folder, write_json
from numpy.testing import assert_array_equal
from PIL import Image

from onnx_autodiff.compiler.errors import AutodiffError, UsageError
from onnx_autodiff.runtime.prepare.augment import parse_augment
from onnx_autodiff.runtime.prepare.image_processor import ImageProcessor
from onnx_autodiff.runtime.prepare.pictures import PictureFolder, is_picture_folder

GREY = np.arange(0, 256, 4, dtype=np.uint8).reshape(8, 8)


@pytest.fixture
def photos(tmp_path):
    return picture_folder(tmp_path / "photos", each=2)


@pytest.fixture
def raw(tmp_path):
    """A processor that leaves the values of an 8 x 8 picture as they are."""
    folder = image_processor_folder(tmp_path / "model")
    write_json(folder / "preprocessor_config.json", do_rescale=False, do_normalize=False)
    return ImageProcessor(companions(folder))


def saved(path, picture=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (picture or Image.fromarray(GREY)).save(path, **options)
    return path


def test_a_folder_as_desktops_leave_it(photos):
    for name in ".cache/a.png", "__MACOSX/red/a.png", "red/._0.png", "cover.png", "red/trip/Z.JPEG":
        saved(photos / name)
    saved(photos / "cafe\u0301 " / "a.png")
    for name in ".DS_Store", "red/Thumbs.db", "red/notes.txt":
        (photos / name).write_text("?")
    (photos / "empty").mkdir()
    (photos / "red" / "up").symlink_to(photos)
    folder = PictureFolder(photos)
    assert folder.labels == ["blue", "blue", "caf\u00e9", "green", "green", "red", "red", "red"]
    assert [file.name for file in folder.files[-3:]] == ["0.png", "1.jpg", "Z.JPEG"]
    assert folder.skipped == 2


def test_pictures_are_told_from_arrays(photos, tmp_path):
    assert is_picture_folder(photos)
    assert not is_picture_folder(photos / "red" / "0.png")
    (tmp_path / "empty").mkdir()
    assert not is_picture_folder(tmp_path / "empty")
    np.save(photos / "x.npy", GREY)
    assert not is_picture_folder(photos)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["test/cat/a.png", "Train/cat/a.png"], r"such as .*Train\.$"),
        (["unzipped/cat/a.png", "unzipped/dog/a.png"], r"such as .*unzipped\.$"),
        (["a.png"], "no folders of pictures"),
    ],
)
def test_a_folder_above_or_below_the_classes_is_refused(tmp_path, names, message):
    for name in names:
        saved(tmp_path / name)
    with pytest.raises(AutodiffError, match=message):
        PictureFolder(tmp_path)


def test_a_train_can_be_a_class(tmp_path):
    for name in "car/a.png", "train/steam/a.png":
        saved(tmp_path / name)
    assert PictureFolder(tmp_path).labels == ["car", "train"]


def bitmap_header(width, height):
    return b"BM" + struct.pack("<IIIIiiHH", 0, 0, 54, 40, width, height, 1, 24) + bytes(24)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("bad.JPG", b"<html>Not found</html>", "not a picture"),
        ("bad.png", b"", "not a picture"),
        ("bad.heic", b"\0\0\0\x18ftypheic", "not a picture"),
        ("bad.png", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "not a picture"),
        ("bad.bmp", bitmap_header(10_000, 10_000), "limit of 80,000,000 pixels"),
        ("bad.bmp", bitmap_header(60_000, 60_000), "limit of 80,000,000 pixels"),
        ("bad.bmp", bitmap_header(1, 5_000), "200 times"),
    ],
    ids=["page", "empty", "heic", "postscript", "large", "huge", "thin"],
)
@pytest.mark.filterwarnings("error")
def test_files_that_cannot_be_used_are_named_at_once(photos, name, content, message):
    for label in "blue", "red":
        (photos / label / name).write_bytes(content)
    with pytest.raises(AutodiffError, match=f"blue.{name} .*{message}.*1 other file.*red.{name}"):
        PictureFolder(photos)


def test_a_picture_that_is_cut_short_is_named_when_it_is_decoded(photos, raw):
    file = photos / "blue" / "0.png"
    file.write_bytes(file.read_bytes()[:200])
    folder = PictureFolder(photos)
    with pytest.raises(AutodiffError, match=r"0\.png cannot be used: it is damaged"):
        folder.load(0, raw)


@pytest.mark.parametrize(
    "form", ["sideways", "sideways tiff", "16 bits", "16-bit tiff", "palette", "alpha", "cmyk"]
)
@pytest.mark.filterwarnings("error")
def test_every_form_of_a_picture_gives_the_same_values(tmp_path, raw, form):
    grey, deep, exif = Image.fromarray(GREY), Image.fromarray(GREY.astype(np.uint16) * 257), Image.Exif()
    exif[0x0112] = 6
    name, picture, options = {
        "sideways": ("a.png", grey.rotate(90), {"exif": exif}),
        "sideways tiff": ("a.tif", grey.rotate(90), {"exif": exif}),
        "16 bits": ("a.png", deep, {}),
        "16-bit tiff": ("a.tif", deep, {}),
        "palette": ("a.png", grey.convert("RGB").quantize(64), {"transparency": bytes(range(64))}),
        "alpha": ("a.png", Image.merge("RGBA", [grey] * 4), {}),
        "cmyk": ("a.tif", grey.convert("CMYK"), {}),
    }[form]
    saved(tmp_path / "photos" / "grey" / name, picture, **options)
    assert_array_equal(PictureFolder(tmp_path / "photos").load(0, raw), [GREY] * 3)


def test_augmentation_is_random_and_repeatable(tmp_path, raw):
    folder = PictureFolder(saved(tmp_path / "photos" / "grey" / "a.png").parents[1])

    def draws(augment):
        random = np.random.default_rng(0)
        return [folder.load(0, raw, augment, random)[0].astype(np.uint8).tobytes() for _ in range(20)]

    assert set(draws(["flip"])) == {GREY.tobytes(), GREY[:, ::-1].tobytes()}
    assert len(set(draws(["crop"]))) > 5
    assert draws(["flip", "crop"]) == draws(["crop", "flip"])
    assert set(draws([])) == {GREY.tobytes()}
    assert_array_equal(folder.load(0, raw, ["flip", "crop"], None), [GREY] * 3)


def test_the_value_of_augment():
    assert parse_augment("Crop, flip") == ("flip", "crop")
    with pytest.raises(UsageError, match="Did you mean 'flip'"):
        parse_augment("crop,flop")


def test_the_checksum_follows_contents_and_labels_and_not_the_place(photos, tmp_path):
    copy = shutil.copytree(photos, tmp_path / "copy")
    assert PictureFolder(copy).checksum == PictureFolder(photos).checksum
    (copy / "red").rename(copy / "rose")
    renamed = PictureFolder(copy).checksum
    saved(copy / "rose" / "0.png")
    assert len({PictureFolder(photos).checksum, renamed, PictureFolder(copy).checksum}) == 3


def test_a_missing_library_says_what_to_install(photos, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(AutodiffError, match=r"pip install.*data"):
        PictureFolder(photos)
