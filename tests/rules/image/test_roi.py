import numpy as np
import pytest
from support import compile_model, f32, gradients, normal


@pytest.mark.parametrize("ties", ["split", "all", "first"])
def test_the_first_of_equal_pixels_wins(ties):
    text = """g (float[1,1,2,2] x, float[1,5] boxes) => (float[1,1,1,1] y) {
        y = MaxRoiPool<pooled_shape=[1, 1]>(x, boxes)
    }"""
    feeds = {"x": f32(-2, -1, -1, -1).reshape(1, 1, 2, 2), "boxes": f32([0, 0, 0, 1, 1])}
    found = gradients(compile_model(text, wrt=["x"], ties=ties), feeds, {"y": f32([[[5]]])})
    assert found["x"].ravel().tolist() == [0, 5, 0, 0]


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("boxes", [[], [[1, 1, 1, 1]], [[7, 7, 9, 9]]], ids=["none", "empty", "outside"])
def test_boxes_that_cover_nothing_give_zeros(boxes, mode):
    text = f"""g (float[1,2,3,3] x, float[n,4] boxes, int64[n] images) => (float[n,2,1,1] y) {{
        y = RoiAlign<mode="{mode}">(x, boxes, images)
    }}"""
    feeds = {
        "x": normal(1, 2, 3, 3),
        "boxes": f32(*boxes).reshape(-1, 4),
        "images": np.zeros(len(boxes), np.int64),
    }
    found = gradients(compile_model(text), feeds, {"y": normal(len(boxes), 2, 1, 1)})
    for name in "x", "boxes":
        np.testing.assert_array_equal(found[name], np.zeros_like(feeds[name]), strict=True)
