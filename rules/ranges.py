"""What is provable about the sign of a forward value, so that guards are paid for only where needed."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_autodiff.compiler.shapes.facts import Array, facts_of

_DEPTH = 6
_KEEP_SIGN = (
    "Cast",
    "Expand",
    "Identity",
    "ReduceMean",
    "ReduceSum",
    "Reshape",
    "Sqrt",
    "Squeeze",
    "Unsqueeze",
)
_NEVER_NEGATIVE = (
    "Abs",
    "Exp",
    "ReduceL1",
    "ReduceL2",
    "ReduceSumSquare",
    "Relu",
    "Sigmoid",
    "Softmax",
    "Softplus",
)


def positive(value: ir.Value | None, strictly: bool = True, depth: int = _DEPTH) -> bool:
    if value is None:
        return False
    if (constant := _contents(value)) is not None:
        return bool((constant > 0 if strictly else constant >= 0).all())
    node = value.producer()
    if node is None or node.domain or not depth:
        return False
    first, second = [*node.inputs, None, None][:2]

    def holds(x: ir.Value | None, strictly: bool = strictly) -> bool:
        return positive(x, strictly, depth - 1)

    match node.op_type:
        case "Add":
            return (holds(first) and holds(second, False)) or (holds(first, False) and holds(second))
        case "Max" | "Clip":
            return holds(first) or holds(second)
        case "Mul" if first is second:
            return not strictly
        case "Pow" if second is not None and (exponent := facts_of(second).constant) is not None:
            return holds(first) or (not strictly and bool((exponent % 2 == 0).all()))
    return holds(first) if node.op_type in _KEEP_SIGN else node.op_type in _NEVER_NEGATIVE and not strictly


def _contents(value: ir.Value) -> Array | None:
    """Also those of a fixed vector such as a running variance, which is too long for its facts."""
    tensor = value.const_value if value.is_initializer() and not value.is_graph_input() else None
    return tensor.numpy() if tensor is not None and len(tensor.shape) == 1 else facts_of(value).constant


def at_zero(position: int) -> Callable[[ir.Node], bool]:
    """For `singular`: the derivative is infinite where this input is 0."""
    return lambda node: not positive(node.inputs[position])


def somewhere(node: ir.Node) -> bool:
    """For `singular`: the derivative is infinite at a point that nothing rules out."""
    return True
