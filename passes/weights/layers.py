"""Finds the linear layers that a weight serves: float or quantized, in any graph, at any opset."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import is_op, operator_name
from onnx_autodiff.compiler.graph.op_sets import IN_ORDER, source_through
from onnx_autodiff.compiler.graph.ports import Functions
from onnx_autodiff.compiler.shapes.inference import constant_tensor
from onnx_autodiff.passes.weights.roles import reads_only_shape

_FLOAT = ("MatMul", "Gemm", "Conv")
_INTEGER = ("MatMulInteger", "ConvInteger")
# Their sizes are attributes, because their weights are packed.
_PACKED = ("MatMulNBits", "MatMulBnb4")
# The input that takes the weight, and the one whose type the real numbers have.
_QUANTIZED = {
    "MatMulInteger": (1, None),
    "ConvInteger": (1, None),
    "QLinearMatMul": (3, 1),
    "QLinearConv": (3, 1),
    "com.microsoft::QGemm": (3, 1),
    "com.microsoft::MatMulNBits": (1, 2),
    "com.microsoft::MatMulBnb4": (1, 2),
    "com.microsoft::DynamicQuantizeMatMul": (1, 2),
    "com.microsoft::MatMulIntegerToFloat": (1, 3),
}


@dataclass(frozen=True)
class Cut:
    """A Split or a Slice that takes a part of a packed matrix."""

    node: ir.Node
    # Which of the outputs, or the position that is read from the sequence of a SplitToSequence.
    part: int | ir.Value
    # The axes that it cuts, in its own order, and counted as the matrix is stored.
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Route:
    """What happens to a weight on its way to a reader."""

    dtype: ir.DataType
    transposed: bool = False
    quantized: bool = False
    cuts: tuple[Cut, ...] = ()
    calls: tuple[ir.Node, ...] = ()
    # The attributes of the innermost call.
    given: Mapping[str, ir.Attr] = field(default_factory=dict)

    def setting(self, node: ir.Node, name: str, default: Any) -> Any:
        attribute = _bound(node, self.given).get(name)
        return default if attribute is None else attribute.value


@dataclass(frozen=True)
class Layer:
    node: ir.Node
    # The input that takes the weight.
    index: int
    route: Route
    # The shape of the whole weight, as it is stored.
    shape: tuple[int, ...]

    def setting(self, name: str, default: int = 0) -> int:
        return int(self.route.setting(self.node, name, default))

    @property
    def is_conv(self) -> bool:
        return "Conv" in self.node.op_type

    @property
    def groups(self) -> int:
        return self.setting("group", 1)

    @property
    def outputs_first(self) -> bool:
        """Whether the weight is stored as [outputs, inputs]."""
        on_the_left = self.index == 0
        flag = self.setting("transA" if on_the_left else "transB")
        return self.is_conv or self.route.transposed ^ bool(flag) ^ on_the_left

    @property
    def sizes(self) -> tuple[int, int]:
        """The number of inputs, of one group, and the number of outputs."""
        if self.node.op_type in _PACKED:
            return self.setting("K"), self.setting("N")
        first, second = self.shape[:2]
        return (second, first) if self.outputs_first else (first, second)

    @property
    def window(self) -> tuple[int, ...]:
        return self.shape[2:] if self.is_conv else ()

    @property
    def last(self) -> ir.Node:
        """The node that gives the layer's result."""
        return rescaling_of(self.node) or self.node

    @property
    def operand(self) -> ir.Value:
        """What the layer is applied to, from before any dynamic quantization."""
        x = self.node.inputs[0 if self.index else 1]
        assert x is not None
        is_dynamic = self.node.op_type in (*_INTEGER, "MatMulIntegerToFloat")
        return (_before_quantization(x) if is_dynamic else None) or x


@dataclass
class Readers:
    """All that reads a weight's values through one of its uses."""

    layers: list[Layer] = field(default_factory=list)
    others: list[ir.Node] = field(default_factory=list)


def readers_of(weight: ir.Value, functions: Functions) -> dict[tuple[ir.Node, int], Readers]:
    tensor = weight.const_value
    assert tensor is not None
    shape = tuple(tensor.shape.numpy())
    found: dict[tuple[ir.Node, int], Readers] = {}
    start = Route(tensor.dtype, quantized=not tensor.dtype.is_floating_point())
    for use in weight.uses():
        readers = found[use] = Readers()
        for node, index, route in _ends(*use, start, len(shape), functions):
            if layer := _as_layer(Layer(node, index, route, shape)):
                readers.layers.append(layer)
            elif not reads_only_shape(node, index):
                readers.others.append(node)
    return found


def layers_of(weight: ir.Value, functions: Functions) -> list[Layer]:
    return [layer for readers in readers_of(weight, functions).values() for layer in readers.layers]


def is_looked_up(weight: ir.Value, functions: Functions) -> bool:
    """Return whether it is an embedding table."""
    others = (node for readers in readers_of(weight, functions).values() for node in readers.others)
    return any(node.op_type.startswith(("Gather", "Embed")) for node in others)


def stored_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return what an initializer or a Constant node holds."""
    if value is None:
        return None
    return value.const_value if value.is_initializer() else constant_tensor(value.producer())


def stored_source(value: ir.Value | None) -> ir.Value | None:
    """Return what `value` was before it was cast, dequantized or reshaped."""
    return None if value is None else source_through(value, *IN_ORDER, "DequantizeLinear")


def _ends(
    node: ir.Node, index: int, route: Route, rank: int, functions: Functions
) -> Iterator[tuple[ir.Node, int, Route]]:
    if (function := functions.get(node.op_identifier())) is not None:
        defaults = {name: x for name, x in function.attributes.items() if x.value is not None}
        route = replace(route, calls=(*route.calls, node), given=defaults | _bound(node, route.given))
        onward = {function.inputs[index]: route}
    elif index == 0 and (following := _passed_through(node, route, rank)):
        onward = {node.outputs[0]: following}
    elif index == 0 and rank == 2 and (axes := _cut_axes(node, route)):
        onward = {
            x: replace(route, cuts=(*route.cuts, Cut(node, part, axes))) for x, part in _parts(node).items()
        }
    else:
        yield node, index, route
        return
    for value, following in onward.items():
        if value.is_graph_output():
            yield node, index, following
        for use in value.uses():
            yield from _ends(*use, following, rank, functions)


def _cut_axes(node: ir.Node, route: Route) -> tuple[int, ...]:
    """Those of a Split or a Slice, if they are fixed. Where it cuts may be known only at run time."""
    if is_op(node, "Split") or _splits_for_single_reads(node, route):
        axes = [route.setting(node, "axis", 0)]
    elif not is_op(node, "Slice"):
        axes = []
    elif len(node.inputs) == 1:
        axes = route.setting(node, "axes", range(len(route.setting(node, "starts", ()))))
    elif len(node.inputs) > 3 and node.inputs[3] is not None:
        axes = _integers(node.inputs[3])
    else:
        axes = list(range(len(_integers(node.inputs[1]))))
    return tuple(axis % 2 ^ route.transposed for axis in axes)


def _splits_for_single_reads(node: ir.Node, route: Route) -> bool:
    if not is_op(node, "SplitToSequence") or node.outputs[0].is_graph_output():
        return False
    keeps_rank = any(node.inputs[1:]) or bool(route.setting(node, "keepdims", 1))
    return keeps_rank and all(is_op(x, "SequenceAt") for x in node.successors())


def _parts(node: ir.Node) -> dict[ir.Value, int | ir.Value]:
    if is_op(node, "SplitToSequence"):
        return {x.outputs[0]: position for x in node.successors() if (position := x.inputs[1]) is not None}
    return {x: index for index, x in enumerate(node.outputs)}


def _integers(value: ir.Value | None) -> list[int]:
    tensor = stored_tensor(stored_source(value))
    return [] if tensor is None else [int(entry) for entry in tensor.numpy().flat]


def _passed_through(node: ir.Node, route: Route, rank: int) -> Route | None:
    if is_op(node, "Identity"):
        return route
    if is_op(node, "Transpose") and rank == 2:
        swaps = list(route.setting(node, "perm", [1, 0])) == [1, 0]
        return replace(route, transposed=route.transposed ^ swaps)
    if is_op(node, "Cast") and (dtype := ir.DataType(route.setting(node, "to", 0))).is_floating_point():
        return replace(route, dtype=dtype)
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        stated = route.setting(node, "output_dtype", 0)
        return replace(route, dtype=ir.DataType(stated or _real_type(node, 1)), quantized=True)
    return None


def _real_type(node: ir.Node, index: int | None) -> ir.DataType:
    scale = None if index is None else stored_tensor(node.inputs[index])
    return ir.DataType.FLOAT if scale is None else scale.dtype


def _as_layer(layer: Layer) -> Layer | None:
    node, rank = layer.node, len(layer.shape)
    fits = rank > 2 if layer.is_conv else rank == 2 or node.op_type in _PACKED
    if not fits:
        return None
    if is_op(node, *_FLOAT):
        is_weight = layer.index == 1 or (layer.index == 0 and not layer.is_conv)
        return layer if is_weight and layer.route.dtype.is_floating_point() else None
    index, typed = _QUANTIZED.get(operator_name(node), (None, None))
    if layer.index != index:
        return None
    if is_op(node, *_INTEGER) and not (rescaling_of(node) and _before_quantization(node.inputs[0])):
        return None
    return replace(layer, route=replace(layer.route, dtype=_real_type(node, typed), quantized=True))


def _bound(node: ir.Node, given: Mapping[str, ir.Attr]) -> dict[str, ir.Attr]:
    """The attributes of `node`, with references to those of a call filled in."""
    found = {
        name: given.get(x.ref_attr_name or "") if x.is_ref() else x for name, x in node.attributes.items()
    }
    return {name: x for name, x in found.items() if x is not None}


def _before_quantization(codes: ir.Value | None) -> ir.Value | None:
    node = None if codes is None else codes.producer()
    return node.inputs[0] if node is not None and is_op(node, "DynamicQuantizeLinear") else None


def rescaling_of(node: ir.Node) -> ir.Node | None:
    """Return the Mul of the Cast and Mul that turn an integer product back into real numbers."""
    if not is_op(node, *_INTEGER):
        return None
    for op_type in "Cast", "Mul":
        readers = node.outputs[0].consumers()
        if len(readers) != 1 or not is_op(node := readers[0], op_type):
            return None
    return node
