"""`--gradient`: a user's backward graph becomes the VJP of a function, operator or node."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.registry import Grads, Rule
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.autodiff.summation import zeros
from onnx_autodiff.compiler.build.expr import Expr
from onnx_autodiff.compiler.errors import AutodiffError, Unsupported
from onnx_autodiff.compiler.graph.functions import define, point_at
from onnx_autodiff.compiler.graph.graphs import all_nodes, captures, describe, subgraphs
from onnx_autodiff.compiler.messages import did_you_mean, near_names
from onnx_autodiff.compiler.shapes.facts import declared
from onnx_autodiff.passes.normalise.user_graphs import load_user_graph

_DOMAIN = "autodiff"
_INPUT = re.compile(r"(input)_(\d+)()|(output)_(\d+)(_grad|)")
_OUTPUT = re.compile(r"input_(\d+)_grad")


def supply_gradients(context: Context) -> list[Path]:
    """Return the files that were read."""
    files: list[Path] = []
    for name, source in context.options.gradient.items():
        nodes = [node for node in all_nodes(context.model) if context.source_name(node) == name]
        nodes = nodes or [_single_node(context, name)]
        graph, read = load_user_graph(context, source, f"The gradient for {name}")
        supplied = CustomGradient(name, graph, name in context.options.inexact)
        files += read
        supplied.check_names()
        for node in nodes:
            supplied.declare_outputs(node)
        key = name if context.source_name(nodes[0]) == name else _wrap(context, nodes[0])
        context.supplied[key] = Rule(supplied.rule, multi_output=True)
    return files


def _single_node(context: Context, name: str) -> ir.Node:
    """Return the node of this name or, as many nodes have none, the one with this output."""
    nodes = list(all_nodes(context.model))
    found = [node for node in nodes if node.name == name]
    found = found or [node for node in nodes if any(y.name == name for y in node.outputs)]
    if len(found) > 1:
        raise AutodiffError(f"--gradient names {name}, which fits {len(found)} nodes. Name one of them.")
    if not found:
        present = sorted({*map(context.source_name, nodes), *(node.name or "" for node in nodes)})
        advice = did_you_mean(near_names(name, present, most=3, cutoff=0.5))
        raise AutodiffError(f"--gradient names {name}, which the model never calls. {advice}".strip())
    if any(map(captures, subgraphs(found[0]))):
        raise AutodiffError(
            f"--gradient names {describe(found[0])}, whose body reads tensors that are not its inputs. "
            "Name a node inside it."
        )
    return found[0]


def _wrap(context: Context, node: ir.Node) -> str:
    """Make the node a call to a function of its own, which no rewrite looks into. Return the rule's key."""
    inputs = [ir.Value(name=context.names.fresh(f"{node.name}/input")) for _ in node.inputs]
    outputs = [
        ir.Value(name=context.names.fresh(f"{node.name}/output"), type=y.type, shape=y.shape)
        for y in node.outputs
    ]
    inner = ir.Node(
        node.domain,
        node.op_type,
        [None if given is None else x for x, given in zip(inputs, node.inputs, strict=True)],
        list(node.attributes.values()),
        overload=node.overload,
        outputs=outputs,
        name=context.node_names.fresh(f"{node.name}/{node.op_type}"),
    )
    model = context.model
    model.opset_imports.setdefault(_DOMAIN, 1)
    graph = ir.Graph(inputs, outputs, nodes=[inner], opset_imports=dict(model.opset_imports))
    graph.meta["source"] = key = f"node::{node.name}"
    node.attributes.clear()
    point_at(node, define(model, _DOMAIN, f"{node.op_type}_with_gradient", graph))
    return key


@dataclass
class CustomGradient:
    name: str
    graph: ir.Graph
    is_inexact: bool

    def check_names(self) -> None:
        for side, values, pattern, forms in (
            ("input", self.graph.inputs, _INPUT, "input_<i>, output_<i> or output_<i>_grad"),
            ("output", self.graph.outputs, _OUTPUT, "input_<i>_grad"),
        ):
            for value in values:
                if not pattern.fullmatch(value.name or ""):
                    raise AutodiffError(
                        f"The gradient for {self.name} has the {side} '{value.name}'. Name it {forms}."
                    )

    def declare_outputs(self, node: ir.Node) -> None:
        """Declare an unknown operator's outputs, whose types may be stated nowhere but in this graph."""
        for port in self.graph.inputs:
            side, index, _ = _parts(port)
            if side == "output" and index < len(node.outputs) and node.outputs[index].type is None:
                node.outputs[index].type, node.outputs[index].shape = port.type, port.shape

    def rule(self, s: Site, gs: Sequence[Expr | None], *inputs: Expr | None, **attributes: Any) -> Grads:
        if self.is_inexact:
            s.estimate(
                "A supplied gradient is not the true derivative, so the check skips what lies behind it"
            )
        taken = {port.name for port in self.graph.inputs}
        for index, g in enumerate(gs):
            if g is not None and f"output_{index}_grad" not in taken:
                raise Unsupported(
                    f"output {index} has a gradient, but the supplied graph takes no output_{index}_grad"
                )
        arguments = {port: self._argument(s, gs, inputs, port) for port in self.graph.inputs}
        positions = [int((value.name or "").split("_")[1]) for value in self.graph.outputs]
        results = dict(zip(positions, s.op.inline(self.graph, arguments, infer=True), strict=True))
        for index, port in zip(positions, self.graph.outputs, strict=True):
            _require_fit(port, _input(inputs, index, port))
        for index, x in enumerate(inputs):
            if s.needs(x):
                if (gradient := results.get(index)) is None:
                    raise Unsupported(
                        f"'{x.value.name}' needs a gradient, but the supplied graph has no "
                        f"input_{index}_grad; add that output, or use --stop-gradient"
                    )
                yield x, gradient

    def _argument(
        self, s: Site, gs: Sequence[Expr | None], inputs: Sequence[Expr | None], port: ir.Value
    ) -> Expr:
        side, index, is_gradient = _parts(port)
        if side == "input":
            return _require_fit(port, _input(inputs, index, port))
        if index >= len(gs):
            raise Unsupported(f"the supplied graph takes {port.name}, but there are only {len(gs)} outputs")
        y = _require_fit(port, s.output(index, declared(port)))
        return y if not is_gradient else zeros(y) if (g := gs[index]) is None else g


def _parts(port: ir.Value) -> tuple[str, int, bool]:
    side, index, *suffix = (port.name or "").split("_")
    return side, int(index), bool(suffix)


def _input(inputs: Sequence[Expr | None], index: int, port: ir.Value) -> Expr:
    if index >= len(inputs) or (x := inputs[index]) is None:
        raise Unsupported(f"the supplied graph has {port.name}, but there is no input {index}")
    return x


def _require_fit(port: ir.Value, x: Expr) -> Expr:
    if declared(port).contradicts(x.facts):
        raise Unsupported(
            f"the supplied graph declares {port.name} as {declared(port)}, but '{x.value.name}' is {x.facts}"
        )
    return x
