"""Branch coverage: which If branches and Loop bodies no point has run, and how to force them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.graph import graphs
from onnx_autodiff.compiler.graph.op_sets import REARRANGING
from onnx_autodiff.runtime.check.report import Omission
from onnx_autodiff.runtime.check.tape.values import Values

# The compiler names the gradient and the copies of a node after it.
_DERIVED = re.compile(r"((/grad/(If|Loop)|/recomputed|/with_tangents)(_\d+)?)+$")
# And so the branches that it adds itself, such as two ways to compute one convolution.
_ADDED_BRANCH = re.compile(r"/(then|else)_branch(_\d+)?$")
_ORIGINAL_NAME = "autodiff.check.name"
_SWITCH = f"{graphs.OWN_PREFIX}force/"
_FORCED_TRIPS = 2
_ONLY_MOVE = (*REARRANGING, "Concat", "Constant", "Gather", "Shape", "Slice")


def remember_names(model: ir.Model) -> None:
    """Record the name of each If and Loop. Call this before inlining, which renames nodes."""
    for node in graphs.all_nodes(model):
        if graphs.is_op(node, "If", "Loop"):
            node.metadata_props[_ORIGINAL_NAME] = node.name or ""


def add_switches(models: Sequence[ir.Model]) -> list[str]:
    """Add bool inputs that make an If take its other branch, or a Loop run twice. Return their names.

    One switch turns a node, its copies and its gradient alike. A node whose gradient cannot be
    found, such as one inside a function with a supplied gradient, gets none.
    """
    families: dict[str, list[tuple[ir.Model, ir.Node]]] = defaultdict(list)
    for model in models:
        for node in graphs.all_nodes(model):
            if graphs.is_op(node, "If", "Loop"):
                families[_switch(node)].append((model, node))
    switches = {name: family for name, family in families.items() if _turns_as_one([n for _, n in family])}
    for name, family in switches.items():
        ports: dict[ir.Model, ir.Value] = {}
        for number, (model, node) in enumerate(family):
            if model not in ports:
                ports[model] = ir.val(name, ir.DataType.BOOL, [])
                model.graph.inputs.append(ports[model])
            _wire(node, ports[model], f"{name}/{number}")
    return list(switches)


def _name(node: ir.Node) -> str:
    return node.metadata_props.get(_ORIGINAL_NAME, "")


def _switch(node: ir.Node) -> str:
    return f"{_SWITCH}{node.op_type}/{_DERIVED.sub('', _name(node))}"


def _is_gradient(node: ir.Node) -> bool:
    return _name(node).count(f"/grad/{node.op_type}") > 0


def _turns_as_one(family: Sequence[ir.Node]) -> bool:
    forward = [node for node in family if not _DERIVED.search(_name(node))]
    backward = [node for node in family if _is_gradient(node) and "/recomputed" not in _name(node)]
    counts = [node.inputs[0] for node in backward if node.op_type == "Loop"]
    # A backward Loop counts the iterations that ran, unless their number was known in advance.
    fixed = any(count is None or ir.convenience.get_const_tensor(count) is not None for count in counts)
    tangents = [node for node in family if "/with_tangents" in _name(node)]
    return 0 < len(forward) <= len(backward or tangents) and not fixed


def _wire(node: ir.Node, switch: ir.Value, stem: str) -> None:
    tape = ir.tape.Tape()
    if node.op_type == "If":
        node.replace_input_with(0, tape.op("Xor", [node.inputs[0], switch]))
    elif not _is_gradient(node):
        count, condition = node.inputs[:2]
        count = count or tape.op("Constant", [], {"value_int": np.iinfo(np.int64).max})
        forced = tape.op("Constant", [], {"value_int": _FORCED_TRIPS})
        node.replace_input_with(0, tape.op("Where", [switch, forced, count]))
        if condition is not None:
            node.replace_input_with(1, tape.op("Or", [condition, switch]))
    for index, added in enumerate(tape.nodes):
        added.name = added.outputs[0].name = f"{stem}_{index}"
    node.prepend(tape.nodes)


@dataclass(frozen=True)
class Missed:
    """A body that did not run, the tensors whose gradients would pass through it, and where that was."""

    node: ir.Node
    tensors: frozenset[str]
    feeds: Values


class Coverage:
    def __init__(self, switches: Collection[str]) -> None:
        self._switches = switches
        self._entered: set[ir.Graph] = set()
        self.missed: dict[ir.Graph, Missed] = {}

    def add(self, entered: Collection[ir.Graph], missed: Mapping[ir.Graph, Missed]) -> None:
        """Count a point at which the gradients were compared."""
        self._entered.update(entered)
        self.missed = {
            body: x
            for body, x in {**missed, **self.missed}.items()
            if body not in self._entered and self._has_own_gradient(body, x.node)
        }

    def _has_own_gradient(self, body: ir.Graph, node: ir.Node) -> bool:
        return _switch(node) in self._switches or not _ADDED_BRANCH.search(body.name or "")

    def can_force(self, body: ir.Graph) -> bool:
        return body in self.missed and _switch(self.missed[body].node) in self._switches

    def forcing(self, bodies: Sequence[ir.Graph]) -> Values:
        """Return the feeds with which the first of `bodies` was missed, with the switches of all turned."""
        feeds = self.missed[bodies[0]].feeds
        switches = (_switch(self.missed[body].node) for body in bodies)
        return feeds | {name: np.array(not feeds.get(name, False)) for name in switches}

    def unverified(self) -> set[str]:
        """Return the tensors whose gradients pass through arithmetic that never ran."""
        computing = (
            missed
            for body, missed in self.missed.items()
            if not all(graphs.is_op(node, *_ONLY_MOVE) for node in body)
        )
        return {name for missed in computing for name in missed.tensors}

    def omissions(self) -> list[Omission]:
        return [
            Omission("branch", f"{_name(missed.node) or missed.node.op_type}/{key}", "no input made it run")
            for body, missed in self.missed.items()
            for key, attribute in missed.node.attributes.items()
            if attribute.value is body
        ]
