"""Sets of standard operators that several analyses treat alike, and the walk back through them."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import is_op

OPSET = 18  # Older models are raised to it.
# After that, only these operators changed their meaning, each at this opset.
CHANGED_MEANING = {"DFT": 20, "GridSample": 20, "GroupNormalization": 21}

# The result holds the first operand's entries in their order, under another shape.
RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
# A runtime need not copy anything for these.
VIEWS = ("Identity", *RESHAPES)
# Every entry once and in its order, in any type.
IN_ORDER = (*VIEWS, "Cast")
# Every entry once, in any order and type.
REARRANGING = (*IN_ORDER, "Transpose")
# Every entry any number of times.
BROADCASTS = ("Expand", "Tile")
# Each entry of the result is one of the first operand's, which may be dropped or repeated.
COPYING = (*REARRANGING, *BROADCASTS, "Gather", "Slice", "Split")
# Each entry of the result depends only on the operands' entries at its own place, after broadcasting.
ELEMENTWISE = (
    *("Abs", "Add", "And", "Cast", "Celu", "Clip", "Cos", "Div", "Elu", "Equal", "Erf", "Exp", "Gelu"),
    *("Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity", "IsNaN", "LeakyRelu", "Less"),
    *("LessOrEqual", "Log", "Max", "Min", "Mish", "Mul", "Neg", "Not", "Or", "Pow", "PRelu", "Reciprocal"),
    *(
        "Relu",
        "Selu",
        "Sigmoid",
        "Sin",
        "Softplus",
        "Softsign",
        "Sqrt",
        "Sub",
        "Sum",
        "Swish",
        "Tanh",
        "Where",
    ),
)


def source_through(
    value: ir.Value, *op_types: str, when: Callable[[ir.Node], bool] = lambda _: True
) -> ir.Value:
    """Return what `value` comes from, through the first operands of these operators, or else of Identity."""
    while (node := value.producer()) is not None and is_op(node, *op_types or ["Identity"]) and when(node):
        if (operand := node.inputs[0]) is None:
            break
        value = operand
    return value
