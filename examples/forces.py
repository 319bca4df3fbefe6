"""Turns an energy model into a force field, and relaxes four Lennard-Jones atoms with it.

python examples/forces.py
"""

import numpy as np
import onnx.parser
import onnxruntime

from onnx_autodiff import differentiate

# The sum of 4 (r^-12 - r^-6) over all pairs of atoms. Any .onnx file with a scalar energy works alike.
ENERGY = """
<ir_version: 10, opset_import: ["" : 18]>
lennard_jones (float[atoms, 3] positions) => (float energy)
<int64[1] middle = {1}, int64[1] last = {2}, int64 above = {1}, float power = {-3}, float four = {4}>
{
    column = Unsqueeze(positions, middle)
    offsets = Sub(column, positions)
    squares = ReduceSumSquare<keepdims=0>(offsets, last)
    upper = Trilu(squares, above)
    pairs = NonZero(upper)
    indices = Transpose(pairs)
    pair_squares = GatherND(squares, indices)
    attraction = Pow(pair_squares, power)
    repulsion = Mul(attraction, attraction)
    terms = Sub(repulsion, attraction)
    total = ReduceSum<keepdims=0>(terms)
    energy = Mul(total, four)
}
"""


def force_field():
    """A function from positions, of any number of atoms, to the energy and the forces."""
    model = differentiate(onnx.parser.parse_model(ENERGY), wrt="positions")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # It would warn about each optional input.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def evaluate(positions):
        energy, gradient = session.run(["energy", "positions_grad"], {"positions": positions})
        return energy, -gradient

    return evaluate


def main():
    evaluate = force_field()
    positions = np.array([[0, 0, 0], [1.3, 0, 0], [0, 1.2, 0], [0.3, 0.4, 1.4]], np.float32)
    for step in range(101):
        energy, forces = evaluate(positions)
        if step % 20 == 0:
            print(f"step {step:3}  largest force {np.abs(forces).max():.4f}  energy {energy:.4f}")
        positions += 0.005 * forces


if __name__ == "__main__":
    main()
