"""onnx-ir can neither read nor write map types, so they travel through it as opaque types."""

from __future__ import annotations

from collections.abc import Iterator

import onnx

from onnx_autodiff.compiler.files.protos import Body, subgraphs

_DOMAIN = "autodiff.map"


def hide_maps(model: onnx.ModelProto) -> None:
    for kind in _innermost_types(model):
        if kind.HasField("map_type"):
            spelled = kind.map_type.SerializeToString(deterministic=True).hex()
            kind.opaque_type.CopyFrom(onnx.TypeProto.Opaque(domain=_DOMAIN, name=spelled))


def restore_maps(model: onnx.ModelProto) -> None:
    for kind in _innermost_types(model):
        if kind.opaque_type.domain == _DOMAIN:
            kind.map_type.CopyFrom(onnx.TypeProto.Map.FromString(bytes.fromhex(kind.opaque_type.name)))


def _innermost_types(model: onnx.ModelProto) -> Iterator[onnx.TypeProto]:
    """Yield each declared type, or that of its elements if it is a sequence or an optional."""
    bodies: list[Body] = [model.graph, *model.functions]
    for body in bodies:
        bodies.extend(graph for node in body.node for graph in subgraphs(node))
        ports = [*body.input, *body.output] if isinstance(body, onnx.GraphProto) else []
        for value in *ports, *body.value_info:
            kind = value.type
            while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
                kind = getattr(kind, str(field)).elem_type
            yield kind
