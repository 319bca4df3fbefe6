"""Keeps a convolution's exact zeros and ties, which decide the gradients of Relu, MaxPool and their kin.

A plain sum gives exactly 0 for a window of zeros, and the same bits for equal windows. Winograd's rounding
depends on a window's place in its tile, so its result is used only for a batch that has no such window.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import Composite, Grads, Rule, composite
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build import control_flow
from onnx_autodiff.compiler.build.expr import INT32, Expr
from onnx_autodiff.passes.conv_layout.image_matrix import ImageMatrix

_MARK = "either way the same function"


def may_tie(x: ImageMatrix, w: Expr) -> Expr:
    """Return a run-time test: may a 3 x 3 convolution, padded by 1 at most, give structural ties or zeros?

    Equal windows have equal pixels at their centres, and a window of zeros holds two equal pixels. A masked,
    pruned or identity kernel also ties where windows differ, and its first filter has zeros.
    """
    return _any(_repeated_pixels(x)) | _any(w.take(0).equals(0))


def _repeated_pixels(x: ImageMatrix) -> Expr:
    """Return a mask of repeated pixels: each image is sorted by a hash, and a second rules out collisions."""
    op, pixels = x.matrix.op, x.height * x.width
    irregular = np.sin(np.arange(1, 2 * x.channels + 1) ** 2).reshape(x.channels, 2)
    hashes = x.with_layout(True).matrix @ op.constant(irregular, x.matrix.dtype)
    first, second = (hashes.take(i, axis=1).reshape([pixels, x.batch]).mT for i in (0, 1))
    first, order = op.multi("TopK", 2, first, [pixels], axis=1)
    second = op.GatherElements(second, order, axis=1)
    same = [keys.slice(1, 1).equals(keys.slice(1, 0, -1)) for keys in (first, second)]
    return same[0] & same[1]


def _any(mask: Expr) -> Expr:
    return mask.cast(INT32).sum() > 0


def exact_where(condition: Expr, exact: Callable[[], Expr], rounded: Expr) -> Expr:
    """Return `exact()` if `condition` holds, and else `rounded`, which takes the gradient either way."""
    (y,) = control_flow.branch(rounded.op, condition, lambda: [exact()], lambda: [rounded])
    node = y.value.producer()
    assert node is not None
    node.meta[_MARK] = True
    return y.op.known_as(y, rounded.facts)


def _unchanged(s: Site, g: Expr, rounded: Expr) -> Grads:
    yield rounded, g


@composite("If")
def either_algorithm(node: ir.Node) -> Composite | None:
    if _MARK not in node.meta:
        return None
    (copy,) = node.attributes["else_branch"].as_graph()
    return Composite(Rule(_unchanged), copy.inputs, [node])
