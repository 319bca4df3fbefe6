import numpy as np
from support import compile_model, f32, gradients, parse


def test_offsets_of_zero_get_the_slope_towards_the_next_pixel():
    """Offsets start at zero in training, which is exactly on the interpolation's kinks."""
    text = """g (float[1,1,2,2] x, float[1,1,1,1] w, float[1,2,2,2] offset) => (float[1,1,2,2] y) {
        y = DeformConv(x, w, offset)
    }"""
    feeds = {"x": f32([[[1, 2], [4, 8]]]), "w": f32([[[1]]]), "offset": np.zeros((1, 2, 2, 2), "f")}
    found = gradients(compile_model(parse(text, 19)), feeds, {"y": np.ones((1, 1, 2, 2), "f")})
    assert found["offset"].tolist() == [[[[3, 6], [-4, -8]], [[1, -2], [4, -8]]]]
