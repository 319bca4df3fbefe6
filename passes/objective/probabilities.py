"""Reads from the model what the tensors that losses judge hold: probabilities, logits, or either."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from functools import cached_property

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import all_nodes, defined, is_op, operands
from onnx_autodiff.compiler.graph.op_sets import RESHAPES
from onnx_autodiff.passes.base.infer_shapes import annotate
from onnx_autodiff.passes.base.inlining import inline_call
from onnx_autodiff.passes.weights.names import Matcher, NoMatch
from onnx_autodiff.passes.weights.trainable import classify_weights
from onnx_autodiff.training.probabilities import (
    arithmetic,  # noqa: F401  (they register rules)
    layout,
)
from onnx_autodiff.training.probabilities.analysis import Analysis, as_probabilities
from onnx_autodiff.training.probabilities.forms import Probabilities
from onnx_autodiff.training.probabilities.trace import Trace

_LAYERS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
_INTEGER_LAYERS = ("MatMulInteger", "ConvInteger", "com.microsoft::MatMulNBits")
_KEEPING_SIGNS = (
    *("Add", "Transpose", "ReduceMean", "GlobalAveragePool", "Cast", "DequantizeLinear", "QuantizeLinear"),
    *RESHAPES,
    *layout.PICKS,
    *layout.BLENDS,
)
# A smaller matrix may only rearrange probabilities, as in [1 - p, p].
_SMALLEST_LAYER = 24


class Reader:
    def __init__(self, context: Context, aliases: Mapping[str, str]) -> None:
        self._context, self._aliases = context, aliases

    def inline_activations(self, tensors: Iterable[ir.Value]) -> None:
        """Inline the calls that stand between these tensors and their logits, where that is allowed."""
        for tensor in tensors:
            while self._inlined(self._analysed(tensor)[1]):
                annotate(self._context)

    def probabilities(self, tensor: ir.Value) -> Probabilities | None:
        return self._analysed(tensor)[0]

    def is_from_layer(self, tensor: ir.Value) -> bool:
        """Return whether it is a linear layer's result, and so free to take any value."""
        with closing(Trace(self._context)) as trace:
            return any(
                trace.node(x, *_INTEGER_LAYERS) or _has_signed_weight(trace, trace.node(x, *_LAYERS))
                for x in _ancestors(trace, tensor)
            )

    def _analysed(self, tensor: ir.Value) -> tuple[Probabilities | None, list[ir.Node]]:
        analysis = Analysis(self._context, self._is_held)
        with closing(analysis.trace):
            found = as_probabilities(analysis.read(tensor))
        return found, [] if found is None else analysis.calls

    def _inlined(self, calls: list[ir.Node]) -> bool:
        present, is_changed = set(all_nodes(self._context.model) if calls else ()), False
        for call in (call for call in dict.fromkeys(calls) if call in present):
            with suppress(AutodiffError):  # The loss then starts from the call's result.
                inline_call(self._context, call, "reach the logits")
                is_changed = True
        return is_changed

    def _is_held(self, value: ir.Value) -> bool:
        return value in self._named or (value.is_initializer() and value in self._trainable)

    @cached_property
    def _trainable(self) -> set[ir.Value]:
        return {weight for weight, reason in classify_weights(self._context.model).items() if reason is None}

    @cached_property
    def _named(self) -> set[ir.Value]:
        """The tensors of `--stop-gradient` and `--wrt`. The selection reports a name that matches none."""
        graph, options = self._context.model.graph, self._context.options
        tensors, found = Matcher(defined(graph), self._aliases), set()
        for pattern in options.stop_gradient:
            with suppress(NoMatch):
                found.update(tensors.match("", pattern))
        for pattern in options.wrt:
            usual = {*self._trainable, *(x for x in graph.inputs if x.dtype and x.dtype.is_floating_point())}
            with suppress(NoMatch):
                found.update(tensors.match("", pattern, usual))
        return found


def _ancestors(trace: Trace, value: ir.Value) -> list[ir.Value]:
    """`value`, and what it is a view, an average or a sum of."""
    found = [value]
    for x in found:
        if (node := trace.node(x, *_KEEPING_SIGNS)) is not None:
            found += [y for y in operands(node)[: 2 if is_op(node, "Add") else 1] if y not in found]
    return found


def _has_signed_weight(trace: Trace, layer: ir.Node | None) -> bool:
    sources = () if layer is None else map(trace.source, _ancestors(trace, operands(layer)[1]))
    stored = (x.const_value for x in sources if x.const_value is not None)
    return any(x.size >= _SMALLEST_LAYER and (x.numpy().flat[:4096] < 0).any() for x in stored)
