"""Readable names for weights that the exporter left with names like `onnx::MatMul_705`."""

from __future__ import annotations

import re

import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import Names, is_op
from onnx_autodiff.passes.weights.roles import uses_of

_GENERATED = re.compile(
    r"onnx::|/|\d+$|_v_\d+$|[Cc]onst(ant)?(_|$)|(val|t|permute|transpose|view|unsqueeze|_to_copy)(_\d+)?$"
)
_SCOPES = "pkg.torch.onnx.name_scopes"
_RECURRENT = {1: "weight_ih", 2: "weight_hh", 3: "bias"}
_STATISTICS = {3: "running_mean", 4: "running_var"}
_BIAS_INPUT = 2


def is_generated(name: str) -> bool:
    """Return whether an exporter generated the name."""
    return _GENERATED.match(name) is not None


def find_aliases(model: ir.Model) -> dict[str, str]:
    """Return an alias for each such weight whose module the file reveals.

    No alias is another tensor's name.
    """
    names, aliases = Names.of_values(model), {}
    for name, value in model.graph.initializers.items():
        is_float = value.dtype is not None and value.dtype.is_floating_point()
        if not (is_float and value.shape is not None and len(value.shape) and is_generated(name)):
            continue
        for node, index in uses_of(value, model.functions):
            if alias := name_for_input(node, index):
                aliases[name] = names.fresh(alias)
                break
    return aliases


def name_for_input(node: ir.Node, index: int) -> str | None:
    """Return what the weight at this input was probably called in its module."""
    prefix = _prefix_of_companion(node) or _prefix_of_scope(node)
    return prefix and prefix + _part(node, index)


def _prefix_of_companion(node: ir.Node) -> str | None:
    """Return the "fc." of a "fc.bias" that the node reads, or that is added to its product."""
    adds = [x for x in node.successors() if is_op(x, "Add")] if is_op(node, "MatMul") else []
    for reader in node, *adds:
        for value in reader.inputs:
            # Exporters merge equal tensors, and the name of a shared one fits only one of its modules.
            if value is None or not value.is_initializer() or len(value.uses()) > 1:
                continue
            found = re.fullmatch(r"(.+[._])(bias|weight)", value.name or "")
            if found and (reader is node or found[2] == "bias"):
                return found[1]
    return None


def _prefix_of_scope(node: ir.Node) -> str | None:
    """Return the path of the module that made `node`, or failing that, the name of the traced call."""
    name = node.name or ""
    if scopes := re.findall(r"'([^', ]+)'", node.metadata_props.get(_SCOPES, "")):
        path = scopes[:-1][-1:] or scopes  # The last is the call itself.
    elif name.startswith("/"):
        path = _without_repeats(name.split("/")[1:-1])
    else:
        path = re.findall(r"^node_([a-z].*)", name)
    return "".join(f"{step}." for step in path) or None


def _without_repeats(scopes: list[str]) -> list[str]:
    """Return the scopes without the repeated ones.

    TorchScript writes the module "layers.0.fc" as "/layers/layers.0/fc".
    """
    return [a for a, b in zip(scopes, [*scopes[1:], ""], strict=False) if not b.startswith(f"{a}.")]


def _part(node: ir.Node, index: int) -> str:
    if is_op(node, "RNN", "GRU", "LSTM"):
        return _RECURRENT.get(index, "state")
    if is_op(node, "BatchNormalization") and index in _STATISTICS:
        return _STATISTICS[index]
    return "bias" if is_op(node, "Add") or index == _BIAS_INPUT else "weight"
