"""The one way in: a file or a ModelProto becomes a well-formed onnx-ir model, or is refused."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files import protos, tensors, validate
from onnx_autodiff.compiler.files.formats import read_proto
from onnx_autodiff.compiler.files.in_place import Extent, StoredTensor
from onnx_autodiff.compiler.files.maps import hide_maps
from onnx_autodiff.compiler.files.nesting import check_nesting
from onnx_autodiff.compiler.files.repair import repair
from onnx_autodiff.compiler.files.scopes import resolve_scopes
from onnx_autodiff.compiler.graph import graphs

Model = onnx.ModelProto | str | os.PathLike[str]


@dataclass
class Source:
    model: ir.Model
    files: list[Path]  # Every file that was read, the model's own first.
    external: bool  # Whether any tensor was stored outside the model file.
    ir_version: int  # As the file has it; the model's may be higher.


def load_model(source: Model) -> Source:
    """Load a model, leaving `source` as it is and large tensors on disk.

    Every graph comes back sorted, with uniquely named nodes, and no name hides one of an outer graph.
    """
    proto, path, extents = _own_proto(source)
    validate.check_header(proto, f"'{path}'" if path else "The model")
    check_nesting(proto)
    parts, skimmed = protos.Parts.of(proto), [proto.graph.initializer[position] for position in extents]
    lengths = {id(tensor): extent.length for tensor, extent in zip(skimmed, extents.values(), strict=True)}
    for tensor in parts.tensors:
        tensors.check_tensor(tensor, lengths.get(id(tensor)))
    ir_version = proto.ir_version
    repair(proto, parts)
    validate.check_bodies(proto)
    data = [tensors.link_external(t, path) for t in parts.tensors if tensors.is_external(t)]
    model = _deserialize(proto)
    for tensor, extent in zip(skimmed, extents.values(), strict=True):
        value = model.graph.initializers[tensor.name]
        if path is not None and value.const_value is not None and not tensors.is_external(tensor):
            value.const_value = StoredTensor.of(value.const_value, path.resolve(), extent)
    resolve_scopes(model)
    for graph in graphs.all_graphs(model):
        for value in graph.initializers.values():
            _describe_initializer(value)
    return Source(model, list(dict.fromkeys([path, *data])) if path else [], bool(data), ir_version)


def external_locations(path: Path) -> list[str]:
    """The files that a model's external data is said to be in, relative to its folder. None is opened."""
    stored = filter(tensors.is_external, protos.Parts.of(read_proto(path)[0]).tensors)
    return sorted({entry.value for x in stored for entry in x.external_data if entry.key == "location"})


def _own_proto(source: object) -> tuple[onnx.ModelProto, Path | None, dict[int, Extent]]:
    if isinstance(source, onnx.ModelProto):
        # onnx-ir's tensors wrap the proto's and rename them, so they need a copy.
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
        return proto, None, {}
    if isinstance(source, str | os.PathLike):
        proto, extents = read_proto(Path(source))
        return proto, Path(source), extents
    raise AutodiffError(f"A model is an onnx.ModelProto or a path, and this is a {type(source).__name__}.")


def _deserialize(proto: onnx.ModelProto) -> ir.Model:
    hide_maps(proto)
    try:
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError, NotImplementedError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise AutodiffError(f"The model cannot be read: {cause}. Export it again.") from error
    for function in model.functions.values():
        function.graph.name = f"{function.domain}::{function.name}"
    return model


def _describe_initializer(value: ir.Value) -> None:
    """Trust the tensor over a stale value_info. An input with a default keeps its dynamic axes."""
    tensor = value.const_value
    assert tensor is not None
    value.type = ir.TensorType(tensor.dtype)
    if not (value.is_graph_input() and _admits(value.shape, tensor.shape.numpy())):
        value.shape = ir.Shape(tensor.shape.numpy())


def _admits(declared: ir.Shape | None, sizes: Sequence[int]) -> bool:
    if declared is None or len(declared) != len(sizes):
        return False
    return all(not isinstance(dim, int) or dim == size for dim, size in zip(declared, sizes, strict=True))
