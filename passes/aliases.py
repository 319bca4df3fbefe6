"""Readable names for weights that the exporter left with names like `onnx::MatMul_705`."""

from __future__ import annotations

import re
from collections.abc import Iterator

import onnx_ir as ir

from onnx_autodiff.compiler.graphs import Names, is_op
from onnx_autodiff.passes.roles import places_of

_GENERATED = re.compile(
    r"onnx::|/|\d+$|_v_\d+$|[Cc]onst(ant)?(_|$)|(val|t|permute|transpose|view|unsqueeze|_to_copy)(_\d+)?$"
)
_SCOPES = "pkg.torch.onnx.name_scopes"
_RECURRENT = {1: "weight_ih", 2: "weight_hh", 3: "bias"}
_BIAS_INPUT = 2


def is_generated(name: str) -> bool:
    """Whether an exporter made the name up."""
    return _GENERATED.match(name) is not None


def find_aliases(model: ir.Model) -> dict[str, str]:
    """An alias for each such weight whose module the file reveals. No alias is another tensor's name."""
    names, aliases = Names.of_values(model), {}
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        if tensor is None or not (tensor.dtype.is_floating_point() and len(tensor.shape) and is_generated(name)):
            continue
        for node, index in places_of(value, model.functions):
            if module := next(filter(None, _modules(node)), None):
                aliases[name] = names.fresh(f"{module}.{_part(node, index)}")
                break
    return aliases


def _modules(node: ir.Node) -> Iterator[str]:
    """Guesses at the path of the module that `node` belongs to, best first."""
    for neighbour in _companions(node):
        if neighbour.is_initializer() and (found := re.fullmatch(r"(.+)\.(bias|weight)", neighbour.name or "")):
            yield found[1]
    # The list ends with the name of the traced call itself.
    yield from re.findall(r"'([^']*)'", node.metadata_props.get(_SCOPES, ""))[-2:-1]
    if (node.name or "").startswith("/"):
        yield _path_of_scopes((node.name or "").split("/")[1:-1])


def _companions(node: ir.Node) -> list[ir.Value]:
    """Where the other parameters of a node's module would be: its inputs, and the bias added after it."""
    adds = [x for x in node.successors() if is_op(x, "Add")] if is_op(node, "MatMul") else []
    return [value for x in (node, *adds) for value in x.inputs if value is not None]


def _path_of_scopes(scopes: list[str]) -> str:
    """TorchScript writes "layers.0" in "/layers/layers.0/fc", and would so repeat "layers"."""
    following = [*scopes[1:], ""]
    return ".".join(a for a, b in zip(scopes, following, strict=False) if not b.startswith(f"{a}."))


def _part(node: ir.Node, index: int) -> str:
    if is_op(node, "RNN", "GRU", "LSTM"):
        return _RECURRENT.get(index, "state")
    return "bias" if is_op(node, "Add") or index == _BIAS_INPUT else "weight"
