"""Asks onnx about one node at a time, so that no weight is copied and no failure spreads."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import onnx
import onnx_ir as ir

from onnx_autodiff.compiler.shapes.facts import Facts, declare, declared
from onnx_autodiff.compiler.shapes.sizes import Size, unknown

_FAILURES = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError)


@functools.cache
def schema_of(domain: str, op_type: str, version: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None


def type_proto(facts: Facts, tokens: dict[Size, str] | None = None) -> onnx.TypeProto:
    """Return `facts` as onnx wants them. `tokens` gains a name for each dynamic size."""
    names = {} if tokens is None else tokens
    value = declare(ir.Value(name="x"), facts, lambda size: names.setdefault(size, f"s{len(names)}"))
    return ir.serde.serialize_value(value).type


def ask_onnx(node: ir.Node, inputs: Sequence[Facts | None], version: int) -> list[Facts] | None:
    try:
        return _infer(node, inputs, version)
    except _FAILURES:
        return None


def objection(node: ir.Node, inputs: Sequence[Facts | None], version: int) -> str | None:
    """Return why onnx rejects `node` with these inputs, if it does."""
    try:
        _infer(node, inputs, version)
    except _FAILURES as error:
        return str(error).rstrip(". \n")
    return None


def _infer(node: ir.Node, inputs: Sequence[Facts | None], version: int) -> list[Facts] | None:
    schema = schema_of(node.domain, node.op_type, version)
    if schema is None or any(facts is not None and facts.dtype is None for facts in inputs):
        return None
    proto = onnx.helper.make_node(
        node.op_type,
        ["" if facts is None else f"x{i}" for i, facts in enumerate(inputs)],
        [f"y{i}" for i in range(len(node.outputs))],
        domain=node.domain,
    )
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    tokens: dict[Size, str] = {}
    given = {f"x{i}": facts for i, facts in enumerate(inputs) if facts is not None}
    types = {name: type_proto(facts, tokens) for name, facts in given.items()}
    data = {
        name: onnx.numpy_helper.from_array(x.constant) for name, x in given.items() if x.constant is not None
    }
    results = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
    sizes = {token: size for size, token in tokens.items()}

    def read(kind: onnx.TypeProto | None) -> Facts:
        if kind is None or kind.WhichOneof("value") not in ("tensor_type", "sequence_type", "optional_type"):
            return Facts()
        try:
            value = ir.serde.deserialize_value_info_proto(onnx.ValueInfoProto(name="y", type=kind), None)
        except (NotImplementedError, ir.serde.SerdeError):
            return Facts()
        found = declared(value, lambda token: sizes[token] if token in sizes else unknown())
        if node.op_type == "Attention" and found.shape and tokens:  # onnx reads a dynamic width as 0.
            return replace(found, shape=tuple(unknown() if size == 0 else size for size in found.shape))
        return found

    return [read(results.get(name)) for name in proto.output]
