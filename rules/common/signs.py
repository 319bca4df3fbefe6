"""What is provable about the sign of a forward value, so that guards are paid for only where needed."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_autodiff.compiler.build.pattern import Pattern, Tensor, formula, ops
from onnx_autodiff.compiler.graph.graphs import is_op, operands
from onnx_autodiff.compiler.graph.op_sets import COPYING
from onnx_autodiff.compiler.shapes.facts import Array, facts_of

_DEPTH = 8
_SAFE_EXPONENTS: dict[ir.DataType | None, float] = {ir.DataType.FLOAT16: 3.5, ir.DataType.FLOAT: 29}
# Each entry of the result is an entry of the first operand, or a sum or a mean of them.
_COPY_OR_SUM = (
    *COPYING,
    *("AveragePool", "GatherElements", "GatherND", "GlobalAveragePool"),
    *("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"),
)
_NEVER_NEGATIVE = (
    "Abs", "Exp", "ReduceL1", "ReduceL2", "ReduceSumSquare", "Relu", "Sigmoid", "Softmax", "Softplus",
)  # fmt: skip
_SUMS = (
    "Add", "Concat", "CumSum", "Mean", "Neg", "Pad", "ScatterElements", "ScatterND", "Sub", "Sum", "Trilu",
    "Where",
)  # fmt: skip
_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")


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
        case "Mul" | "Div":
            return holds(first) and holds(second)
        case "Pow" if second is not None:
            exponent = facts_of(second).constant
            return holds(first) or (not strictly and exponent is not None and bool((exponent % 2 == 0).all()))
        case "Where" if not strictly and (found := _linear_above.match(value)):
            return holds(found["below"])
        case "Sqrt" | "Reciprocal":
            return holds(first)
        case "Shape" | "Size":  # Where a size is 0, there is nothing to divide by it.
            return True
    return holds(first) if node.op_type in _COPY_OR_SUM else node.op_type in _NEVER_NEGATIVE and not strictly


@formula
def _linear_above(x: Tensor, beta: Tensor, threshold: Tensor, below: Tensor) -> Pattern:
    """where(beta * x > 20, x, softplus(beta * x) / beta), as PyTorch exports a softplus."""
    scaled = x * beta.where(lambda value, _: positive(value, depth=0))
    limit = threshold.where(lambda value, _: positive(value, depth=0))
    return ops.Where(ops.Greater(x | scaled, limit), x, below)


@formula
def _below_maximum(x: Tensor) -> Pattern:
    return x - ops.ReduceMax(x, ...)


def _contents(value: ir.Value) -> Array | None:
    """Also those of a fixed vector such as a running variance, which is too long for its facts."""
    tensor = value.const_value if value.is_initializer() and not value.is_graph_input() else None
    return tensor.numpy() if tensor is not None and len(tensor.shape) == 1 else facts_of(value).constant


def is_norm_at_zero(value: ir.Value | None) -> bool:
    """Whether `value` may be 0, and is a sum of products and of terms that are never negative.

    A root of that is a norm, a distance or a deviation. It has a kink at 0, and not a vertical tangent.
    """
    if value is None or positive(value):
        return False
    pending, seen = [value], set()
    while pending:
        term = pending.pop()
        dtype, node = facts_of(term).dtype, term.producer()
        if term in seen or (dtype is not None and not dtype.is_floating_point()):
            continue
        seen.add(term)
        if (constant := _contents(term)) is not None:
            if constant.any():
                return False
        elif node is None:
            return False
        elif positive(term, strictly=False) or is_op(node, *_PRODUCTS, "ConstantOfShape"):
            continue
        elif is_op(node, "Mul"):
            factors = [x for x in operands(node) if (known := _contents(x)) is None or not known.all()]
            pending += factors if len(factors) == 1 else []
        elif is_op(node, *_COPY_OR_SUM, *_SUMS, "Div"):
            pending += operands(node)[: None if is_op(node, *_SUMS) else 1]
        else:
            return False
    return True


def at_zero(position: int) -> Callable[[ir.Node], bool]:
    """For `singular`: the derivative is infinite where this input is 0."""
    return lambda node: not positive(node.inputs[position])


def steep_root(node: ir.Node) -> bool:
    """For `singular`: a root whose operand may pass through 0."""
    return not (positive(node.inputs[0]) or is_norm_at_zero(node.inputs[0]))


def somewhere(node: ir.Node) -> bool:
    """For `singular` and `non_finite`: at a point that nothing rules out."""
    return True


def below_zero(node: ir.Node) -> bool:
    """For `non_finite`: where the first operand is negative."""
    return not positive(node.inputs[0], strictly=False)


def above_zero(node: ir.Node) -> bool:
    """For `non_finite`: where the operand is large. `x - max(x)` and `-x ** 2` never are."""
    exponent = operands(node)[0]
    if exponent.is_initializer() and exponent.const_value is not None:
        # A weight that is kept as its logarithm, and would have to triple to overflow.
        return not (exponent.const_value.numpy() < _SAFE_EXPONENTS.get(exponent.dtype, 0)).all()
    return not _never_positive(exponent)


def _never_positive(value: ir.Value, depth: int = _DEPTH) -> bool:
    if (node := value.producer()) is None or node.domain or not depth:
        return False
    match node.op_type, operands(node):
        case "Neg", [x]:
            return positive(x, strictly=False)
        case "Sub", _:
            return _below_maximum.match(value) is not None
        case "Mul", [a, b]:
            return any(
                positive(x, strictly=False) and _never_positive(y, depth - 1) for x, y in ((a, b), (b, a))
            )
    return node.op_type in _COPY_OR_SUM and _never_positive(operands(node)[0], depth - 1)


def is_cubic(node: ir.Node) -> bool:
    """For `non_finite`: a polynomial of degree 3 or more in one tensor, which overflows float16 at 40."""
    return _polynomial(node.outputs[0], depth=4)[1] >= 3


def _polynomial(value: ir.Value, depth: int) -> tuple[ir.Value, int]:
    """The tensor that `value` is a polynomial in, and its degree."""
    node = value.producer()
    if node is None or not depth or not is_op(node, "Add", "Mul", "Sub"):
        return value, 1
    parts = [_polynomial(x, depth - 1) for x in operands(node) if facts_of(x).constant is None]
    if len({variable for variable, _ in parts}) != 1:
        return value, 1
    degrees = [degree for _, degree in parts]
    return parts[0][0], sum(degrees) if is_op(node, "Mul") else max(degrees)
