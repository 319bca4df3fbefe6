"""Draws Grad-CAM for the digit classifier: the parts of each image that raise its predicted class.

pip install matplotlib
python examples/grad_cam.py grad_cam.png
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from matplotlib.figure import Figure

from onnx_autodiff import differentiate

FIXTURES = Path(__file__).parent.parent / "fixtures"
# The result of the last convolution, after its activation.
FEATURES = "/Relu_1_output_0"


def grad_cam(images):
    """The predicted class of each image, and a heat map for it."""
    model = onnx.load(FIXTURES / "digits.onnx")
    model.graph.output.append(
        onnx.helper.make_tensor_value_info(FEATURES, onnx.TensorProto.FLOAT, ["batch", 16, 8, 8])
    )
    logits, features = run(model, ["logits", FEATURES], image=images)
    classes = logits.argmax(axis=1)

    # A one-hot seed asks for the gradient of that class's logit alone.
    seeds = np.eye(10, dtype=np.float32)[classes]
    backward = differentiate(model, wrt=FEATURES, of="logits")
    (gradient,) = run(backward, [f"{FEATURES}_grad"], image=images, logits_grad=seeds)
    importance = gradient.mean(axis=(2, 3), keepdims=True)
    return classes, np.maximum((importance * features).sum(axis=1), 0)


def run(model, outputs, **feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(outputs, feeds)


def draw(images, classes, heats):
    figure = Figure(figsize=(1.2 * len(images), 2.8), layout="constrained")
    axes = figure.subplots(2, len(images), subplot_kw={"xticks": [], "yticks": []})
    for (above, below), image, predicted, heat in zip(axes.T, images, classes, heats, strict=True):
        above.set_title(f"read as {predicted}")
        above.imshow(image[0], cmap="gray_r")
        below.imshow(heat, cmap="inferno", vmin=0)
    axes[0, 0].set_ylabel("image")
    axes[1, 0].set_ylabel("Grad-CAM")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", help="the .png file to write")
    picture = parser.parse_args().picture

    data = np.load(FIXTURES / "digits_held_out.npz")
    _, first_of_each_digit = np.unique(data["logits_target"], return_index=True)
    images = data["image"][first_of_each_digit]
    draw(images, *grad_cam(images)).savefig(picture)


if __name__ == "__main__":
    main()
