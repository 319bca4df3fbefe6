"""Running one node at a time on onnxruntime."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from onnx_autodiff.compiler.graph.graphs import operator_name
from onnx_autodiff.runtime.check.tape.values import tensors
from onnx_autodiff.runtime.engine.ort import RunError, Session

Operands = Sequence[Any]
_MOST_PACKED_BYTES, _GROUP_INDEX = 2**23, 4
_MIN_IR_VERSION = 4  # Before it, every initializer had to be an input too.


def _insert(items: list[Any], item: Any, position: Any = None) -> list[Any]:
    at = len(items) if position is None else position.item()
    return [*items[:at], item, *items[at:]]


# None and an empty list do not say which type they are, and a session would need to know.
_IN_PYTHON: dict[str, Callable[..., Any]] = {
    "Identity": lambda value: value,
    "Optional": lambda value=None: value,
    "OptionalGetElement": lambda value: value,
    "OptionalHasElement": lambda value=None: np.array(value is not None),
    "SequenceConstruct": lambda *items: list(items),
    "SequenceInsert": _insert,
    "SequenceLength": lambda items: np.array(len(items), np.int64),
}


class Kernel:
    """An operator with its attributes, for operands of any type. Raises RunError where it has no kernel."""

    def __init__(self, node: onnx.NodeProto, name: str, library: Library) -> None:
        self.node, self.name, self.library = node, name, library
        self.attributes: dict[str, Any] = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        self._sessions: dict[Hashable, Session] = {}

    def __call__(self, operands: Operands) -> list[Any]:
        if self.name in _IN_PYTHON:
            return [_IN_PYTHON[self.name](*operands)]
        if self.name == "BatchNormalization":  # In training mode it overwrites its statistics.
            operands = [*operands[:3], *map(np.array, operands[3:])]
        if self.name == "com.microsoft::MatMulNBits" and operands[1].size > _MOST_PACKED_BYTES:
            return [self._in_parts(operands)]
        return list(self._session(operands).run(feeds(operands)).values())

    def _in_parts(self, operands: Operands) -> Any:
        """Fed a weight, the kernel unpacks all of it at once."""
        columns = self.attributes["N"]
        step = max(columns * _MOST_PACKED_BYTES // operands[1].size, 1)
        parts = []
        for start in range(0, columns, step):
            part = [
                x if x is None or index in (0, _GROUP_INDEX) else x.reshape(columns, -1)[start : start + step]
                for index, x in enumerate(operands)
            ]
            count = len(part[1])
            part[1] = part[1].reshape(count, *operands[1].shape[1:])
            part[2:] = [None if x is None else x.ravel() for x in part[2:]]
            parts.append(self.variant(N=count)._run(part))
        return np.concatenate(parts, -1)

    def _run(self, operands: Operands) -> Any:
        return next(iter(self._session(operands).run(feeds(operands)).values()))

    def _session(self, operands: Operands) -> Session:
        """Return a session. One serves all sizes, unless onnxruntime must know them to load the node."""
        general = tuple(map(_signature, operands))
        if general in self._sessions:
            return self._sessions[general]
        exact = general, tuple(getattr(value, "shape", None) for value in operands)
        if exact not in self._sessions:
            with contextlib.suppress(RunError):
                self._sessions[general] = _open(self.model(operands, sized=False))
                return self._sessions[general]
            self._sessions[exact] = _open(self.model(operands, sized=True))
        return self._sessions[exact]

    def variant(self, outputs: int = 1, **attributes: Any) -> Kernel:
        """Return the same operator with other attributes, or more outputs."""
        return self.library.standard(self.name, outputs, **(self.attributes | attributes))

    def model(self, operands: Operands, *, sized: bool) -> onnx.ModelProto:
        """Return a model of this node alone, whose inputs are named as `feeds` names them."""
        graph = onnx.GraphProto(name="kernel", node=[self.node])
        graph.node[0].input.extend("" if value is None else str(i) for i, value in enumerate(operands))
        for name, value in feeds(operands).items():
            if _is_exotic(value):
                graph.initializer.append(onnx.numpy_helper.from_array(value, name))
            else:
                graph.input.append(helper.make_value_info(name, _type(value, sized)))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.node.output if name)
        return helper.make_model(graph, opset_imports=self.library.opsets, ir_version=self.library.ir_version)


class Library:
    """The kernels of one model. Nodes that are alike share one, and so its sessions."""

    def __init__(self, model: ir.Model) -> None:
        self.opsets = [helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
        self.ir_version = max(model.ir_version, _MIN_IR_VERSION)
        self._kernels: dict[bytes, Kernel] = {}

    def shared(self, node: ir.Node) -> Kernel:
        return self._intern(_anonymous(node), operator_name(node))

    def private(self, node: ir.Node) -> Kernel:
        """Return a kernel with new sessions, whose random numbers therefore start from the beginning."""
        return Kernel(_anonymous(node), operator_name(node), self)

    def standard(self, op_type: str, outputs: int = 1, **attributes: Any) -> Kernel:
        domain, _, name = op_type.rpartition("::")
        node = helper.make_node(
            name, [], [f"y{i}" for i in range(outputs)], domain=domain or None, **attributes
        )
        return self._intern(node, op_type)

    def _intern(self, node: onnx.NodeProto, name: str) -> Kernel:
        key = node.SerializeToString()
        if key not in self._kernels:
            self._kernels[key] = Kernel(node, name, self)
        return self._kernels[key]


def feeds(operands: Operands) -> dict[str, Any]:
    return {str(i): value for i, value in enumerate(operands) if value is not None}


def _open(model: onnx.ModelProto) -> Session:
    return Session(model.SerializeToString(), threads=1, optimize=False, arena=False)


def _anonymous(node: ir.Node) -> onnx.NodeProto:
    return onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        output=[f"y{i}" if output.name else "" for i, output in enumerate(node.outputs)],
        attribute=map(ir.serde.serialize_attribute, node.attributes.values()),
    )


def _is_exotic(value: Any) -> bool:
    """Return whether it is a 4-bit or 8-bit float tensor.

    NumPy cannot feed those, so they are built into the model.
    """
    return isinstance(value, np.ndarray) and value.dtype.isbuiltin == 2


def _signature(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return id(value) if _is_exotic(value) else (value.dtype, value.ndim)
    return value[0].dtype if value else None


def _type(value: Any, sized: bool) -> onnx.TypeProto:
    element = helper.np_dtype_to_tensor_dtype(tensors(value)[0].dtype)
    if isinstance(value, list):
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(element, None))
    return helper.make_tensor_type_proto(element, value.shape if sized else [None] * value.ndim)
