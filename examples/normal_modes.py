"""Finds how a water molecule vibrates, from the Hessian of its energy, and draws the three ways.

pip install matplotlib
python examples/normal_modes.py normal_modes.png
"""

import argparse

import numpy as np
import onnx.parser
from matplotlib.figure import Figure

from onnx_autodiff import Derivatives, differentiate

# Springs on two bonds and on their angle, in attojoules and angstroms. Any file with a scalar energy will do.
ENERGY = """
<ir_version: 10, opset_import: ["" : 18]>
water (float[3, 2] positions) => (float energy)
<float[2, 3] ends = {-1, 1, 0, -1, 0, 1}, int64[1] last = {1}, int64[1] first = {0},
 float[3] rest = {0.9572, 0.9572, 1.8242}, float[3] half_stiffness = {4.225, 4.225, 0.35}>
{
    bonds = MatMul(ends, positions)
    lengths = ReduceL2<keepdims=0>(bonds, last)
    directions = LpNormalization(bonds)
    products = ReduceProd<keepdims=0>(directions, first)
    cosine = ReduceSum(products)
    angle = Acos(cosine)
    coordinates = Concat<axis=0>(lengths, angle)
    strain = Sub(coordinates, rest)
    squares = Mul(strain, strain)
    energy = MatMul(squares, half_stiffness)
}
"""
HALF_ANGLE = 1.8242 / 2
POSITIONS = 0.9572 * np.array(
    [[0, 0], *([side * np.sin(HALF_ANGLE), -np.cos(HALF_ANGLE)] for side in (-1, 1))]
)
MASSES = np.array([15.995, 1.008, 1.008])
# From the root of an eigenvalue in these units to a wavenumber in 1/cm.
WAVENUMBER = 1302.8


def normal_modes():
    """The wavenumber of each vibration, and how it moves the atoms."""
    energy = Derivatives(differentiate(onnx.parser.parse_model(ENERGY), wrt="positions", mode="hessian"))
    hessian = energy({"positions": POSITIONS}).hessians["positions"]["positions"].reshape(6, 6)
    weights = MASSES.repeat(2) ** -0.5
    eigenvalues, vectors = np.linalg.eigh(weights[:, None] * hessian * weights)
    # The lowest three are 0: they move or turn the whole molecule.
    return WAVENUMBER * np.sqrt(eigenvalues[3:]), (vectors.T * weights)[3:].reshape(3, 3, 2)


def draw(wavenumbers, motions):
    figure = Figure(figsize=(7.5, 2.1), layout="constrained")
    names = "bend", "symmetric stretch", "asymmetric stretch"
    for axes, name, wavenumber, motion in zip(
        figure.subplots(1, 3), names, wavenumbers, motions, strict=True
    ):
        axes.plot(*POSITIONS[[1, 0, 2]].T, color="silver", linewidth=5, zorder=0)
        axes.scatter(*POSITIONS.T, s=[900, 350, 350], c=["tab:red", "white", "white"], edgecolors="black")
        axes.quiver(*POSITIONS.T, *motion.T, color="tab:blue", scale=1.2, scale_units="xy", width=0.015)
        axes.set(
            title=f"{name}\n{wavenumber:,.0f} / cm", aspect="equal", xlim=(-1.4, 1.4), ylim=(-1.15, 0.35)
        )
        axes.axis("off")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", help="the .png file to write")
    draw(*normal_modes()).savefig(parser.parse_args().picture)


if __name__ == "__main__":
    main()
