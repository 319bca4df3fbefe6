"""A quantized model's twin without rounding, whose true gradient is the straight-through estimate.

Each operator that rounds gives way to its formula, and the integers between such operators become floats.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.registry import RULES, call
from onnx_autodiff.compiler.build.expr import FLOAT, Builder, Expr
from onnx_autodiff.compiler.build.replace import substitute
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.compiler.graph.graphs import all_nodes, is_op, operator_name, redirect, subgraphs
from onnx_autodiff.compiler.graph.ports import bodies
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.shapes.facts import Facts, facts_of, record
from onnx_autodiff.compiler.shapes.inference import attribute_values
from onnx_autodiff.compiler.shapes.onnx_inference import schema_of
from onnx_autodiff.passes.base.infer_shapes import annotate


def has_rounding(model: ir.Model) -> bool:
    return any(_rounds(node) or "Quantize" in node.op_type for node in all_nodes(model))


def remove_rounding(models: Sequence[ir.Model]) -> None:
    """Turn models without functions into their twins. Each may read the outputs of those before it."""
    real_outputs: set[str | None] = set()
    for model in models:
        for node in all_nodes(model):
            node.attributes.pop("accuracy_level", None)  # The kernel itself can then be used.
        if not (real_outputs or any(_rounds(x) or "QuantizeLinear" in x.op_type for x in all_nodes(model))):
            continue
        context = Context(model, Options())
        annotate(context)
        for node in all_nodes(model):
            with contextlib.suppress(Unsupported):  # Then no gradient passes through it either.
                _write_out(Builder(context, prefix=f"{node.name}/twin"), node)
        floats = _Floats(context)
        floats.declare(*(x for x in model.graph.inputs if x.name in real_outputs))
        floats.spread(model.graph)
        real_outputs.update(x.name for x in model.graph.outputs if x in floats.values)


def _rounds(node: ir.Node) -> bool:
    rule = RULES.get(operator_name(node))
    return rule is not None and rule.rounds(node)


def _write_out(op: Builder, node: ir.Node) -> None:
    rule, inputs = RULES.get(operator_name(node)), [None if x is None else op.wrap(x) for x in node.inputs]
    reads_codes = any(x is not None and x.facts.quantized for x in inputs)
    if is_op(node, "DynamicQuantizeLinear") and (x := inputs[0]) is not None:
        codes, scale, zero_point = map(op.wrap, node.outputs)
        redirect(codes.value, (x / scale + zero_point.cast(FLOAT)).cast(codes.dtype).value)
        *_, cast = emitted = op.release()
        record(cast.outputs[0], codes.facts)
        node.append(emitted)
    elif rule is not None and rule.surrogate is not None and (rule.rounds(node) or reads_codes):
        results = call(rule.surrogate, [op, node, *inputs], attribute_values(node))
        substitute(op, node, [results] if isinstance(results, Expr) else results)


class _Floats:
    """Keeps quantized tensors in float32, from the Cast that makes them to whatever needs an integer."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.values: set[ir.Value] = set()

    def declare(self, *values: ir.Value) -> None:
        self.values.update(values)
        for value in values:
            value.type = None if value.type is None else ir.TensorType(FLOAT)

    def spread(self, graph: ir.Graph) -> None:
        for node in list(graph):
            if subgraphs(node):
                self._through_subgraphs(node)
            elif is_op(node, "Cast", "CastLike") and facts_of(node.outputs[0]).quantized:
                node.op_type = "Cast"
                node.resize_inputs(1)
                node.attributes.add(ir.AttrInt64("to", FLOAT))
                self.declare(node.outputs[0])
            elif not self.values.isdisjoint(node.inputs):
                self._through(node)

    def _through(self, node: ir.Node) -> None:
        """Operands and results that share their type with a float become floats, if the operator allows."""
        schema = schema_of(node.domain, node.op_type, self._context.model.opset_imports.get(node.domain, 1))
        if schema is None:
            return
        inputs, outputs = (
            [formals[min(i, len(formals) - 1)] for i in range(len(values))]
            for formals, values in ((schema.inputs, node.inputs), (schema.outputs, node.outputs))
        )
        given = list(zip(node.inputs, inputs, strict=True))
        real = {
            formal.type_str for x, formal in given if x in self.values and "tensor(float)" in formal.types
        }
        for index, (x, formal) in enumerate(given):
            if x is not None and (x in self.values) != (formal.type_str in real):
                op = Builder(self._context)
                node.replace_input_with(index, self._converted(op, x))
                node.prepend(op.release())
        self.declare(*(y for y, formal in zip(node.outputs, outputs, strict=True) if formal.type_str in real))

    def _through_subgraphs(self, node: ir.Node) -> None:
        for body in bodies(node, {}):
            for outer, inner in body.entries:
                if outer is not None and facts_of(inner).quantized:
                    self.declare(inner)
                    for index in (
                        i for i, x in enumerate(node.inputs) if x is outer and x not in self.values
                    ):
                        op = Builder(self._context)
                        node.replace_input_with(index, self._converted(op, outer))
                        node.prepend(op.release())
            self.spread(body.graph)
            for outer, inner in body.exits:
                if outer is not None and facts_of(outer).quantized:
                    self.declare(outer)
                    if inner not in self.values:  # A placeholder for what the other branch saves.
                        real = self._converted(Builder(self._context, body.graph), inner)
                        real.type = ir.TensorType(FLOAT)
                        body.graph.outputs[:] = [real if x is inner else x for x in body.graph.outputs]

    def _converted(self, op: Builder, value: ir.Value) -> ir.Value:
        """Return an integer as a float, or a float as the integer that it stands for."""
        x = op.wrap(value)
        if value not in self.values:
            return op.Cast(x, to=FLOAT).value
        return op.Cast(op.Round(op.append(ir.node("Identity", [value]), [Facts(FLOAT)])[0]), to=x.dtype).value
