"""Spoils some labels of the digits, and finds them again: after training, their own gradients stay large.

pip install matplotlib
python examples/mislabelled.py mislabelled.png
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from onnx_autodiff import Derivatives, Trainer, differentiate

FIXTURES = Path(__file__).parent.parent / "fixtures"
MODEL = FIXTURES / "digits.onnx"
SPOILT, EPOCHS = 30, 8


def gradient_norms(images, labels, random):
    """Train on all examples, and return the norm of each one's gradient."""
    trainer = Trainer(differentiate(MODEL, loss="cross-entropy", optimizer="adamw,lr=2e-3"))
    for _ in range(EPOCHS):
        for rows in np.array_split(random.permutation(len(labels)), len(labels) // 64):
            trainer.step({"image": images[rows], "logits_target": labels[rows]})

    model = differentiate(MODEL, loss="cross-entropy", per_example=True)
    weights = {x.name: trainer.state[x.name] for x in model.graph.input if x.name in trainer.state}
    gradients = Derivatives(model)({"image": images, "logits_target": labels} | weights).gradients
    return np.sqrt(sum(np.square(g).reshape(len(labels), -1).sum(axis=1) for g in gradients.values()))


def draw(images, labels, truth):
    figure = Figure(figsize=(10, 3.9), layout="constrained")
    figure.suptitle("The examples with the largest gradients, and their labels. Red ones were spoilt.")
    grid = figure.subplots(3, SPOILT // 3, subplot_kw={"xticks": [], "yticks": []})
    for axes, image, label, right in zip(grid.flat, images, labels, truth, strict=True):
        axes.imshow(image[0], cmap="gray_r")
        axes.set_title(label, color="black" if label == right else "tab:red")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", help="the .png file to write")
    picture = parser.parse_args().picture

    data, random = np.load(FIXTURES / "digits_train.npz"), np.random.default_rng(0)
    images, truth = data["image"], data["logits_target"]
    labels, spoilt = truth.copy(), random.choice(len(truth), SPOILT, replace=False)
    labels[spoilt] = (truth[spoilt] + random.integers(1, 10, SPOILT)) % 10

    suspects = np.argsort(-gradient_norms(images, labels, random))[:SPOILT]
    print(f"{np.isin(suspects, spoilt).sum()} of the {SPOILT} largest gradients are those of spoilt labels.")
    draw(images[suspects], labels[suspects], truth[suspects]).savefig(picture, dpi=75)


if __name__ == "__main__":
    main()
