"""Refusing a malformed model with its cause.

onnx.checker cannot do this: it rejects nodes out of order and unknown operators, which are welcome here.
"""

from __future__ import annotations

import functools
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import onnx

from onnx_autodiff.compiler import limits
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files import protos

_AGAIN = "Correct the model, or export it again."
_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional
_HOLDERS: dict[int, Literal["t", "g"]] = {onnx.AttributeProto.TENSOR: "t", onnx.AttributeProto.GRAPH: "g"}
_Functions = Mapping[tuple[str, str, str], onnx.FunctionProto]


def check_header(model: onnx.ModelProto, name: str) -> None:
    """Refuse what is wrong with a model as a whole."""
    for part, present in ("graph", model.HasField("graph")), ("opset import", model.opset_import):
        if not present:
            cause = "is truncated, or is not an ONNX model" if model.ListFields() else "is empty"
            raise AutodiffError(f"{name} has no {part}: it {cause}. Export or download it again.")
    if not model.graph.output:
        raise AutodiffError(f"Graph '{model.graph.name}' has no outputs. {_AGAIN}")
    if model.ir_version > limits.MAX_IR_VERSION:
        raise AutodiffError(
            f"{name} has IR version {model.ir_version}, and onnxruntime loads up to {limits.MAX_IR_VERSION}. "
            "Export it for an older version."
        )
    _require_known(f"{name} has IR version", model.ir_version, onnx.IR_VERSION)
    for training in model.training_info:
        if training.update_binding:
            weights = ", ".join(f"'{binding.key}'" for binding in training.update_binding)
            raise AutodiffError(
                f"The model's training_info modifies tensors in place: graph '{training.algorithm.name}' "
                f"overwrites {weights} of graph '{model.graph.name}', so they have no one value to "
                "differentiate at. Remove training_info and its update bindings."
            )


def check_bodies(model: onnx.ModelProto) -> None:
    """Refuse bad opsets, names and nodes, in every graph and function."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    roots: list[tuple[protos.Body, Iterable[onnx.OperatorSetIdProto]]] = [(model.graph, model.opset_import)]
    for root, imports in roots + [(function, function.opset_import) for function in model.functions]:
        opsets = {opset.domain: opset.version for opset in imports}
        _check_opset(root, opsets.get("", limits.MIN_OPSET))
        _check_body(root, ChainMap(), opsets, functions)
    _refuse_references(model.graph)


def _refuse_references(graph: onnx.GraphProto) -> None:
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.ref_attr_name:
                raise AutodiffError(
                    f"The {protos.describe(node, graph)} refers to the attribute "
                    f"'@{attribute.ref_attr_name}', but is not in a function. {_AGAIN}"
                )
        for subgraph in protos.subgraphs(node):
            _refuse_references(subgraph)


def _check_opset(body: protos.Body, version: int) -> None:
    if not limits.MIN_OPSET <= version <= limits.MAX_OPSET:
        raise AutodiffError(
            f"Graph '{protos.title(body)}' uses opset {version}, and onnxruntime runs opsets "
            f"{limits.MIN_OPSET} to {limits.MAX_OPSET}. Export the model with one of those, "
            "or convert it with onnx.version_converter."
        )
    _require_known(f"Graph '{protos.title(body)}' uses opset", version, onnx.defs.onnx_opset_version())


def _require_known(claim: str, version: int, newest: int) -> None:
    """Refuse what is newer than the installed onnx, which would answer with older schemas and types."""
    if version > newest:
        raise AutodiffError(
            f"{claim} {version}, and onnx {onnx.__version__} knows only up to {newest}. "
            "Upgrade it with 'pip install --upgrade onnx', or export the model for an older version."
        )


def _check_body(
    body: protos.Body, outer: ChainMap[str, str], opsets: Mapping[str, int], functions: _Functions
) -> None:
    own = _definitions(body)
    scope = outer.new_child(own)
    for node in body.node:
        for name in node.input:
            if name and name not in own and name not in outer:
                raise AutodiffError(
                    f"The name '{name}' is undefined: {protos.describe(node, body)} reads it, and no "
                    f"input, initializer or node provides it. {_AGAIN}"
                )
        for fault in _node_faults(node, opsets, functions):
            raise AutodiffError(f"The {protos.describe(node, body)} {fault}. {_AGAIN}")
        for subgraph in protos.subgraphs(node):
            _check_body(subgraph, scope, opsets, functions)
    for name in protos.output_names(body):
        if name not in scope:
            raise AutodiffError(
                f"The output '{name}' of graph '{protos.title(body)}' is undefined: no input, initializer "
                f"or node provides it. {_AGAIN}"
            )


def _definitions(body: protos.Body) -> dict[str, str]:
    """Return each name that a body defines, with the node that does so, if any."""
    given = protos.given_names(body)
    weights = [tensor.name for tensor in body.initializer] if isinstance(body, onnx.GraphProto) else []
    for name, count in (Counter(given) | Counter(weights)).items():
        if count > 1 or not name:
            fault = f"'{name}' twice" if name else "a value without a name"
            raise AutodiffError(
                f"Graph '{protos.title(body)}' lists {fault} among its inputs and initializers. {_AGAIN}"
            )
    own = dict.fromkeys(given, "")
    for node in body.node:
        for name in filter(None, node.output):
            if name in own:
                first = f"the output of node '{own[name]}'" if own[name] else "an input or initializer"
                raise assigned_twice(name, protos.describe(node, body), first)
            own[name] = node.name
    return own


def assigned_twice(name: str, node: str, first: str) -> AutodiffError:
    return AutodiffError(
        f"The name '{name}' is assigned twice: {node} overwrites {first}. "
        "A tensor that is modified in place has no gradient. Give each result a name of its own."
    )


def _node_faults(node: onnx.NodeProto, opsets: Mapping[str, int], functions: _Functions) -> Iterator[str]:
    if not node.op_type:
        yield "names no operator"
    if not node.domain and "" not in opsets:
        yield "is a standard operator, but the model imports no standard opset"
    if len({attribute.name for attribute in node.attribute}) < len(node.attribute):
        yield "has an attribute twice"
    for attribute in node.attribute:
        if not attribute.type and not attribute.ref_attr_name:
            yield f"has the attribute '{attribute.name}' without a type"
        if (held := _HOLDERS.get(attribute.type)) and not (
            attribute.HasField(held) or attribute.ref_attr_name
        ):
            yield f"has the attribute '{attribute.name}' without a value"
        if not node.domain and attribute.s.decode(errors="ignore").encode() != attribute.s:
            yield f"has the attribute '{attribute.name}' with a value that is not UTF-8 text"
    if function := functions.get((node.domain, node.op_type, node.overload)):
        yield from _count_faults("inputs", len(node.input), 0, len(function.input))
        yield from _count_faults("outputs", len(node.output), 0, len(function.output))
    elif signature := _signature(node.op_type, opsets.get(node.domain, 0), node.domain):
        yield from signature.faults(node)


def _count_faults(ports: str, count: int, least: int, most: int) -> Iterator[str]:
    if not least <= count <= most:
        bound = "" if least == most else "at least " if count < least else "at most "
        yield f"has {count} {ports}, and takes {bound}{least if count < least else most}"


class _Signature:
    """What a schema demands of a node, read once, because each access to a schema copies from C++."""

    def __init__(self, schema: onnx.defs.OpSchema, opset: int) -> None:
        self._opset = opset
        self._inputs = schema.min_input, schema.max_input
        self._outputs = schema.min_output, schema.max_output
        self._formal_inputs = [(formal.name, formal.option) for formal in schema.inputs]
        self._types: dict[str, Any] = {name: formal.type for name, formal in schema.attributes.items()}
        self._required = sorted(name for name, attribute in schema.attributes.items() if attribute.required)

    def faults(self, node: onnx.NodeProto) -> Iterator[str]:
        yield from _count_faults("inputs", len(node.input), *self._inputs)
        yield from _count_faults("outputs", len(node.output), *self._outputs)
        for index, name in enumerate(node.input):
            if not name:
                formal, option = self._formal_inputs[min(index, len(self._formal_inputs) - 1)]
                if option != _OPTIONAL:
                    yield f"omits its required input '{formal}'"
        # Names with two leading underscores are reserved for runtimes' own use.
        given = {a.name: a.type for a in node.attribute if not a.name.startswith("__")}
        for name, kind in given.items():
            if name not in self._types:
                yield f"has the attribute '{name}', which is unknown at opset {self._opset}"
            elif kind != self._types[name]:
                yield f"has the attribute '{name}' with another type than {self._types[name].name}"
        for name in self._required:
            if name not in given:
                yield f"lacks its required attribute '{name}'"
        if node.op_type == "Constant" and len(given) != 1:
            yield f"has {len(given)} values, and takes 1"


@functools.lru_cache(maxsize=1024)
def _signature(op_type: str, opset: int, domain: str) -> _Signature | None:
    if not 0 < opset < 2**31 or not onnx.defs.has(op_type, opset, domain):
        return None
    return _Signature(onnx.defs.get_schema(op_type, opset, domain), opset)
