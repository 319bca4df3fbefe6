import numpy as np
import pytest
from support import compile_model, f32, gradients, manifest, normal, parse, run

ROW = f32(1, 3, 7).reshape(1, 1, 1, 3)


def sampling(attributes):
    signature = "g (float[1,1,1,3] x, float[1,1,n,2] grid) => (float[1,1,1,n] y)"
    return parse(f"{signature} {{ y = GridSample<{attributes}>(x, grid) }}", 20)


def along_row(*positions):
    return f32(*([position, 0] for position in positions)).reshape(1, 1, -1, 2)


@pytest.mark.parametrize(
    ("padding", "slopes"),
    [("zeros", [1, 2, 4, -7, 0]), ("border", [0, 0, 4, 0, 0]), ("reflection", [-4, 0, 4, 0, -4])],
)
def test_kinks_at_whole_pixels_follow_pytorch(padding, slopes):
    compiled = compile_model(sampling(f'padding_mode="{padding}", align_corners=1'))
    found = gradients(
        compiled, {"x": ROW, "grid": along_row(-2, -1, 0, 1, 2)}, {"y": np.ones((1, 1, 1, 5), "f")}
    )
    assert found["grid"][..., 0].ravel().tolist() == slopes


def test_points_outside_read_zeros_and_not_a_masked_pixel():
    compiled = compile_model(sampling("align_corners=0"))
    feeds = {
        "x": ROW * np.inf,
        "grid": along_row(-9, 1e30),
        manifest(compiled)["seeds"]["y"]: normal(1, 1, 1, 2),
    }
    assert not any(value.any() for value in run(compiled, feeds).values())


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_nearest_mode_breaks_ties_as_the_forward_pass_does(padding):
    source = sampling(f'mode="nearest", padding_mode="{padding}"')
    feeds, seed = {"x": ROW, "grid": along_row(*np.arange(-12, 13) / 3)}, normal(1, 1, 1, 25)
    y = run(source, feeds)["y"]
    found = gradients(compile_model(source), feeds, {"y": seed})
    np.testing.assert_allclose(found["x"].ravel(), [seed[y == pixel].sum() for pixel in ROW.flat], atol=1e-5)
    assert not found["grid"].any()


def test_affine_grid_in_half_precision():
    text = "g (float16[a,b,c] x, int64[4] s) => (float16[?,?,?,?] y) { y = AffineGrid(x, s) }"
    feeds = {"x": np.ones((2, 2, 3), "f2"), "s": np.array([2, 1, 2, 2])}
    found = gradients(compile_model(parse(text, 20)), feeds, {"y": np.ones((2, 2, 2, 2), "f2")})
    assert found["x"].tolist() == [[[0, 0, 4], [0, 0, 4]]] * 2
