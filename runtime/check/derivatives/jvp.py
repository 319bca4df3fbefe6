"""Numerical Jacobian-vector products (JVPs): the tangents of a node's results, from its operands'.

Nothing here knows a derivative. A linear node is run on the tangents themselves, which is its exact
difference; a node that selects keeps its selection; any other gets a finite difference.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from onnx_autodiff.compiler.graph.op_sets import COPYING
from onnx_autodiff.runtime.check.derivatives.differences import Differences, Stencil, Tangents
from onnx_autodiff.runtime.check.tape.kernels import Kernel, Operands
from onnx_autodiff.runtime.check.tape.values import each, is_float


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FLAT = _names(
    """Bernoulli BitCast Ceil DynamicQuantizeLinear EyeLike Floor Hardmax MelWeightMatrix Multinomial
    RandomNormalLike RandomUniformLike Round Sign ai.onnx.ml::Binarizer ai.onnx.ml::LabelEncoder
    ai.onnx.ml::OneHotEncoder ai.onnx.ml::TreeEnsemble ai.onnx.ml::TreeEnsembleClassifier
    ai.onnx.ml::TreeEnsembleRegressor"""
)
_LINEAR = frozenset(COPYING) | _names(
    """Add AveragePool CenterCropPad Col2Im Compress Concat ConcatFromSequence CumSum DepthToSpace
    GatherElements GatherND GlobalAveragePool Mean Neg Optional OptionalGetElement Pad ReduceMean ReduceSum
    ReverseSequence SequenceAt SequenceConstruct SequenceErase SequenceInsert SpaceToDepth SplitToSequence
    Sub Sum Trilu Where"""
)
_PRODUCTS = _names("Conv ConvTranspose Gemm MatMul Mul")  # Linear in each of two factors; then a bias.
_BY_PACKED_WEIGHTS = _names("com.microsoft::MatMulNBits com.microsoft::MatMulBnb4")
_BIAS_OF_PACKED = 5
_SCATTERS = _names("ScatterElements ScatterND")


class TangentPropagator:
    """Pushes tangents through nodes, keeping to the conventions where the derivative is not unique."""

    def __init__(self, ties: str) -> None:
        self._differences = Differences()
        self._selections: dict[str, Callable[[Kernel, Operands, Tangents], Any]] = {
            "CastLike": lambda _, __, tangents: tangents[0],
            "Clip": _clip,
            "Relu": lambda _, operands, tangents: np.where(operands[0] > 0, tangents[0], 0),
            "Max": functools.partial(_extremum, np.max, ties),
            "Min": functools.partial(_extremum, np.min, ties),
            "ReduceMax": functools.partial(_reduced_extremum, np.max, ties),
            "ReduceMin": functools.partial(_reduced_extremum, np.min, ties),
            "MaxPool": _max_pool,
        }

    def __call__(self, kernel: Kernel, operands: Operands, tangents: Tangents, stencil: Stencil) -> Tangents:
        name = kernel.name
        if name in _FLAT:
            return []
        if name in _LINEAR:
            return kernel(_filled(operands, tangents))
        if name == "Resize" and not kernel.attributes.get("extrapolation_value"):
            return [] if tangents[0] is None else kernel([tangents[0], *operands[1:]])
        if name in _PRODUCTS:
            return [_product(kernel, operands, tangents)]
        if name in _BY_PACKED_WEIGHTS and all(tangent is None for tangent in tangents[1:]):
            return kernel([tangents[0], *operands[1:_BIAS_OF_PACKED]])
        if name in _SCATTERS and kernel.attributes.get("reduction", b"none") in (b"none", b"add"):
            return [_scatter(kernel, operands, tangents)]
        if name in self._selections:
            return [self._selections[name](kernel, operands, tangents)]
        return self._differences(kernel, operands, tangents, stencil)


def _filled(operands: Operands, tangents: Tangents) -> list[Any]:
    """Return the operands with tangents in place of the floats. Indices, axes and conditions stay."""
    return [
        tangent if tangent is not None else each(np.zeros_like, x) if is_float(x) else x
        for x, tangent in zip(operands, tangents, strict=True)
    ]


def _padded(operands: Operands, count: int) -> list[Any]:
    return [*operands, *[None] * (count - len(operands))]


def _product(kernel: Kernel, operands: Operands, tangents: Tangents) -> Any:
    (a, b, *bias), (da, db, *dbias) = operands, tangents
    pairs = [pair for pair in ((da, b), (a, db)) if all(factor is not None for factor in pair)]
    first, *others = pairs or [(np.zeros_like(a), b)]
    total = kernel([*first, *_filled(bias, dbias)])[0]
    return total + kernel(others[0])[0] if others else total


def _scatter(kernel: Kernel, operands: Operands, tangents: Tangents) -> Any:
    """Return a scatter's tangent. Every update counts, also one that a duplicate index overwrites."""
    data, indices, updates = _filled(operands, tangents)
    [kept] = kernel([data, indices, np.zeros_like(updates)])
    return kernel.variant(reduction="add")([kept, indices, updates])[0]


def _clip(_: Kernel, operands: Operands, tangents: Tangents) -> Any:
    x, low, high = _padded(operands, 3)
    dx, dlow, dhigh = _padded(_filled(operands, tangents), 3)
    if low is not None:
        x, dx = np.maximum(x, low), np.where(x < low, dlow, dx)
    return dx if high is None else np.where(x > high, dhigh, dx)


def _max_pool(kernel: Kernel, operands: Operands, tangents: Tangents) -> Any:
    _, indices = kernel.variant(outputs=2, storage_order=0)(operands)
    return tangents[0].ravel()[indices]


def _extremum(best: Any, ties: str, _: Kernel, operands: Operands, tangents: Tangents) -> Any:
    x, dx = (np.stack(np.broadcast_arrays(*items), -1) for items in (operands, _filled(operands, tangents)))
    return _of_winners(best, ties, x, dx)


def _reduced_extremum(best: Any, ties: str, kernel: Kernel, operands: Operands, tangents: Tangents) -> Any:
    x, axes = _padded(operands, 2)
    axes = kernel.attributes.get("axes", []) if axes is None else axes.ravel().tolist()
    if not axes and not kernel.attributes.get("noop_with_empty_axes"):
        axes = range(x.ndim)
    if x.size == 0:
        return None
    reduced = sorted({axis % x.ndim for axis in axes})
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    rows = [*(x.shape[axis] for axis in kept), -1]
    x, dx = (array.transpose([*kept, *reduced]).reshape(rows) for array in (x, tangents[0]))
    tangent = _of_winners(best, ties, x, dx)
    return np.expand_dims(tangent, reduced) if kernel.attributes.get("keepdims", 1) else tangent


def _of_winners(best: Any, ties: str, x: Any, dx: Any) -> Any:
    """Return the tangent of the extremum along the last axis."""
    wins = x == best(x, -1, keepdims=True)
    if ties == "first":
        wins &= wins.cumsum(-1) == 1
    total = np.where(wins, dx, 0).sum(-1)
    return total / np.maximum(wins.sum(-1), 1) if ties == "split" else total
