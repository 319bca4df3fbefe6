import numpy as np
import pytest
from folders import companions, write_json
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from onnx_autodiff import AutodiffError
from onnx_autodiff.runtime.prepare.image_processor import ImageProcessor

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 31, 3), np.uint8))


def processor(folder, model_size=None, kind="ViTImageProcessor", **settings):
    write_json(folder / "preprocessor_config.json", image_processor_type=kind, **settings)
    return ImageProcessor(companions(folder), model_size)


def channels_first(picture):
    return np.asarray(picture).transpose(2, 0, 1)


def test_an_old_file_that_names_no_processor_goes_by_the_models_type(tmp_path):
    write_json(tmp_path / "preprocessor_config.json", size=8, crop_pct=0.8)
    found = ImageProcessor(companions(tmp_path, model_type="resnet"))(PICTURE)
    expected = PICTURE.resize((15, 10), Image.Resampling.BICUBIC).crop((3, 1, 11, 9))
    assert found.dtype == np.float32
    assert_allclose(found, channels_first(expected) / 127.5 - 1, atol=1e-6)


@pytest.mark.parametrize(
    ("mode", "size", "resized", "box"),
    [
        ("center", None, (15, 10), (4, 1, 12, 9)),
        ("squash", None, (10, 10), (1, 1, 9, 9)),
        ("center", (4, 4), (7, 5), (2, 0, 6, 4)),
    ],
)
def test_timm_rounds_the_corner_of_its_crop_to_even(tmp_path, mode, size, resized, box):
    settings = {"input_size": [3, 8, 8], "crop_pct": 0.8, "crop_mode": mode, "interpolation": "bilinear"}
    settings |= {"mean": [0, 0, 1], "std": [1, 2, 1]}
    found = ImageProcessor(companions(tmp_path, pretrained_cfg=settings), size)(PICTURE)
    expected = np.asarray(PICTURE.resize(resized, Image.Resampling.BILINEAR).crop(box)) / 255
    assert_allclose(found, channels_first((expected - settings["mean"]) / settings["std"]), atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "DetrImageProcessor"}, "DetrImageProcessor is not among"),
        ({"do_pad": True}, "do_pad"),
        ({"size": {"shortest_edge": 8, "longest_edge": 9}}, "longest_edge"),
        ({"size": 10**6}, "not between"),
        ({"resample": 9}, "resample"),
        ({"image_std": [1, 0, 1]}, "image_std"),
        ({"image_mean": [0.5]}, "image_mean"),
        ({"size": {"shortest_edge": 8}}, "different sizes"),
        ({"size": 8, "model_size": (6, 6)}, "8 x 8, and the model takes 6 x 6"),
        ({"pretrained_cfg": {"crop_mode": "border"}}, "border"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, settings, message):
    with pytest.raises(AutodiffError, match=f"{message}.*--processor"):
        processor(tmp_path, **settings)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(AutodiffError, match=r"preprocessor_config\.json.*--processor"):
        ImageProcessor(companions(tmp_path))


def test_without_resizing_a_picture_must_have_the_models_size(tmp_path):
    unchanged = processor(tmp_path, (20, 31), do_resize=False, do_rescale=False, do_normalize=False)
    assert_array_equal(unchanged(PICTURE), channels_first(PICTURE))
    with pytest.raises(AutodiffError, match="31 x 20, and the model takes 20 x 31"):
        unchanged(PICTURE.rotate(90, expand=True))
