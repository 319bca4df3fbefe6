import numpy as np
import onnx
import pytest
from support import run
from weights import stored

image = pytest.importorskip("matplotlib.image")


def test_the_picture_has_heat_maps_below_grey_digits(script):
    script("grad_cam.py", "cam.png")
    colourful = np.ptp(image.imread("cam.png")[..., :3], axis=2) > 0.1
    above, below = np.array_split(colourful, 2)
    assert above.mean() < 0.01 < 0.2 < below.mean()


def test_the_heat_matches_backpropagation_in_numpy(script):
    example = script("grad_cam.py", "cam.png")
    images = np.load(example.FIXTURES / "digits_held_out.npz")["image"][:6]
    classes, heats = example.grad_cam(images)

    model = onnx.load(example.FIXTURES / "digits.onnx")
    model.graph.output.extend(
        map(onnx.helper.make_empty_tensor_value_info, [example.FEATURES, "/Relu_2_output_0"])
    )
    weights, (logits, features, hidden) = stored(model), run(model, {"image": images}).values()
    pooled_gradient = (weights["head.weight"][logits.argmax(axis=1)] * (hidden > 0)) @ weights[
        "hidden.weight"
    ]
    # Pooling moves a gradient within its channel, and so keeps the channel's sum.
    importance = pooled_gradient.reshape(6, 16, -1).sum(axis=2) / 64
    np.testing.assert_array_equal(classes, logits.argmax(axis=1))
    np.testing.assert_allclose(heats, np.einsum("nc,nchw->nhw", importance, features).clip(0), atol=1e-5)
    assert heats.max() > 0.01
