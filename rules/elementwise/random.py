"""Random operators."""

from __future__ import annotations

from typing import Any

from onnx_autodiff.compiler.autodiff.registry import Grads, no_derivative, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import Expr

no_derivative("Bernoulli", "Multinomial", reason="its draws are discrete")


@vjp("RandomNormalLike", "RandomUniformLike", ignores={0}, reason="only its input's shape is read")
def noise(s: Site, g: Expr, like: Expr, **distribution: Any) -> Grads:
    yield from ()


@vjp("Dropout", elementwise=True)
def dropout(
    s: Site, g: Expr, x: Expr, ratio: Expr | None = None, training: Expr | None = None, *, seed: int = 0
) -> Grads:
    s.treat_as_constant(ratio, "its ratio decides what is drawn")
    if training is None or training.ints == [0]:
        yield x, g
        return
    dropped = training.cast(g.dtype) * (0.5 if ratio is None else ratio.cast(g.dtype))
    yield x, s.mask(g, s.output(1)) / (1 - dropped)
