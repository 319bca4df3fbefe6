"""How each operator that changed between opsets 7 and 18 is written at 18.

An operator that only gained types, or attributes whose defaults keep its meaning, needs no adapter.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.compiler.graph import graphs


@dataclasses.dataclass
class Edit:
    """An old node, and the means to rewrite it."""

    node: ir.Node
    opset: int
    value_names: graphs.Names
    node_names: graphs.Names
    # Of the first input, where proven.
    dtype: ir.DataType | None = None
    rank: int | None = None

    def input(self, index: int) -> ir.Value | None:
        return self.node.inputs[index] if index < len(self.node.inputs) else None

    def set_input(self, index: int, value: ir.Value | None) -> None:
        self.node.resize_inputs(max(index + 1, len(self.node.inputs)))
        self.node.replace_input_with(index, value)

    def take(self, attribute: str, default: Any = None) -> Any:
        """Remove an attribute, and return its value."""
        return self.node.attributes.pop(attribute).value if attribute in self.node.attributes else default

    def set(self, **attributes: Any) -> None:
        self.node.attributes.update({a.name: a for a in ir.convenience.convert_attributes(attributes)})

    def value(self, label: str) -> ir.Value:
        return ir.Value(name=self.value_names.fresh(f"autodiff/{self.node.name}/{label}"))

    def make(
        self, op_type: str, inputs: Sequence[Any], outputs: Sequence[ir.Value], **attributes: Any
    ) -> ir.Node:
        """Return a helper node, placed on the same device as the old one."""
        name = self.node_names.fresh(f"{self.node.name}/{op_type}")
        node = ir.node(op_type, inputs, attributes, outputs=outputs, name=name)
        node.device_configurations = tuple(
            dataclasses.replace(placement, sharding_specs=()) for placement in self.node.device_configurations
        )
        return node

    def before(
        self, op_type: str, *inputs: Any, output: ir.Value | None = None, **attributes: Any
    ) -> ir.Value:
        output = output or self.value(op_type)
        self.node.prepend(self.make(op_type, inputs, [output], **attributes))
        return output

    def constant(self, content: Any, dtype: DTypeLike = np.int64) -> ir.Value:
        tensor = ir.tensor(np.array(content, dtype))
        output = self.before("Constant", value=tensor)
        output.dtype, output.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
        return output

    def scalar_like_input(self, number: float) -> ir.Value:
        if self.dtype is None or not self.dtype.is_floating_point():
            return self.before("CastLike", self.constant(number, np.float32), self.input(0))
        with np.errstate(over="ignore"):
            return self.constant(number, self.dtype.numpy())

    def rewire(self, inputs: Sequence[ir.Value | None], outputs: Sequence[ir.Value]) -> None:
        self.node = graphs.rewire(self.node, inputs, outputs)

    def run_flattened(self, axis: int, *others: ir.Value) -> None:
        """Run the node on its input as a matrix, and give the result its shape back."""
        x, y, flat = self.input(0), self.node.outputs[0], self.value("flat")
        shape = self.before("Shape", x)
        self.rewire([self.before("Flatten", x, axis=axis), *others], [flat])
        self.node.append(self.make("Reshape", [flat, shape], [y], allowzero=1))


def _known(value: ir.Value | None) -> np.ndarray | None:
    """Return the content of a constant that no caller can override."""
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _to_inputs(*attributes: str) -> Callable[[Edit], None]:
    """Return the adapter for integer attributes that became the inputs after the first."""

    def adapt(edit: Edit) -> None:
        for index, attribute in enumerate(attributes, start=1):
            content = np.ravel(edit.take(attribute, ()))
            if content.size or attribute != "axes":
                edit.set_input(index, edit.constant(content))

    return adapt


def _split(edit: Edit) -> None:
    if sizes := edit.take("split"):
        edit.set_input(1, edit.constant(sizes))
    elif edit.input(1) is None:
        edit.node.resize_inputs(1)
        edit.set(num_outputs=len(edit.node.outputs))


def _scatter(edit: Edit) -> None:
    edit.node.op_type = "ScatterElements"


def _roi_align(edit: Edit) -> None:
    edit.set(coordinate_transformation_mode="output_half_pixel")


def _dropout(edit: Edit) -> None:
    x, (y, *masks) = edit.input(0), edit.node.outputs
    edit.rewire([x, edit.constant(edit.take("ratio", 0.5), np.float32)], [y])
    # onnxruntime fills the old mask with zeros, and the new one with ones. Before 10 it has the data's type.
    for mask in filter(_is_read, masks):
        zero = edit.constant(False, bool) if edit.opset >= 10 else edit.scalar_like_input(0)
        edit.before("Expand", zero, edit.before("Shape", x), output=mask)


def _upsample(edit: Edit) -> None:
    scales = edit.input(1) or edit.constant(edit.take("scales"), np.float32)
    edit.node.op_type = "Resize"
    edit.set_input(1, None)
    edit.set_input(2, scales)
    edit.set(coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def _resize(edit: Edit) -> None:
    (_resize_10 if edit.opset < 11 else _resize_11)(edit)


def _resize_10(edit: Edit) -> None:
    # Nearest neighbours round down on an axis that grows, and up on one that shrinks.
    scales = edit.input(1)
    known = _known(scales)
    _upsample(edit)
    if edit.node.attributes.get_string("mode", "nearest") != "nearest":
        return
    if known is None or (known.min(initial=1) < 1 < known.max(initial=1)):
        if known is None:
            down, up = (edit.before(op, scales, edit.constant(1, np.float32)) for op in ("Min", "Max"))
        else:
            down, up = (edit.constant(bound(known, 1), np.float32) for bound in (np.minimum, np.maximum))
        shrink = {"coordinate_transformation_mode": "asymmetric", "mode": "nearest", "nearest_mode": "ceil"}
        edit.set_input(0, edit.before("Resize", edit.input(0), None, down, output=None, **shrink))
        edit.set_input(2, up)
    elif known.min(initial=1) < 1:
        edit.set(nearest_mode="ceil")


def _resize_11(edit: Edit) -> None:
    # Empty tensors stood in for the inputs that are now left out.
    text = edit.node.attributes.get_string
    coordinates, sizes = text("coordinate_transformation_mode"), _known(edit.input(3))
    if coordinates != "tf_crop_and_resize":
        edit.set_input(1, None)
    if edit.input(3) is None or (sizes is not None and not sizes.size):
        edit.node.resize_inputs(3)
    else:
        edit.set_input(2, None)
    # The standard dropped this mode. TensorFlow's use of it has an equal; onnxruntime still runs the others.
    if (coordinates, text("mode", "nearest"), text("nearest_mode")) == (
        "tf_half_pixel_for_nn",
        "nearest",
        "floor",
    ):
        edit.set(coordinate_transformation_mode="half_pixel", nearest_mode="round_prefer_ceil")


def _batch_normalization(edit: Edit) -> None:
    is_spatial = edit.take("spatial", 1)
    if any(output.name for output in edit.node.outputs[1:]):
        if not is_spatial:
            raise Unsupported("training mode with spatial=0 has no later form")
        _batch_normalization_in_training(edit)
    elif is_spatial:
        edit.node.resize_outputs(1)
    else:
        # Each activation has its own statistics, so it is a channel.
        vector = edit.constant([-1])
        edit.run_flattened(1, *(edit.before("Reshape", value, vector) for value in edit.node.inputs[1:]))


def _batch_normalization_in_training(edit: Edit) -> None:
    outputs = [*edit.node.outputs, *(ir.Value(name="") for _ in range(5 - len(edit.node.outputs)))]
    edit.rewire(edit.node.inputs, [output if output.name else edit.value("unused") for output in outputs[:3]])
    edit.set(training_mode=1)
    if not any(map(_is_read, outputs[3:])):
        return
    saved_mean, saved_var = (output if output.name else None for output in outputs[3:])
    x, axes = edit.before("Reshape", edit.input(0), edit.constant([0, 0, -1])), edit.constant([0, 2])
    edit.before("ReduceMean", x, axes, keepdims=0, output=saved_mean)
    centred = edit.before("Sub", x, edit.before("ReduceMean", x, axes))
    variance = edit.before("ReduceMean", edit.before("Mul", centred, centred), axes, keepdims=0)
    epsilon = edit.scalar_like_input(edit.node.attributes.get_float("epsilon", 1e-5))
    # What onnxruntime saves under the name of the variance is the inverse deviation.
    edit.before("Reciprocal", edit.before("Sqrt", edit.before("Add", variance, epsilon)), output=saved_var)


def _scan(edit: Edit) -> None:
    # Scan-8 has a batch axis in front of everything, which becomes a second Scan around it.
    lengths, *inputs = edit.node.inputs
    if lengths is not None:
        raise Unsupported("its sequence_lens input has no later form")
    rows, results = [edit.value("row") for _ in inputs], [edit.value("result") for _ in edit.node.outputs]
    inner = {name: edit.take(name) for name in ("body", "num_scan_inputs")}
    scan = edit.make("Scan", rows, results, **inner, scan_input_directions=edit.take("directions") or None)
    edit.rewire(inputs, edit.node.outputs)
    edit.set(
        body=ir.Graph(rows, results, nodes=[scan], name=f"{edit.node.name}/batch"), num_scan_inputs=len(rows)
    )


def _softmax(edit: Edit) -> None:
    # The old operators work on all the axes from `axis` onwards, as one.
    axis = edit.take("axis", 1)
    edit.set(axis=-1)
    if axis != -1 and axis + 1 != edit.rank:
        edit.run_flattened(axis)


def _clip(edit: Edit) -> None:
    for index, attribute in enumerate(("min", "max"), start=1):
        if (bound := edit.take(attribute)) is not None:
            edit.set_input(index, edit.scalar_like_input(bound))


def _pad_value(edit: Edit) -> None:
    if value := edit.take("value"):
        edit.set_input(2, edit.scalar_like_input(value))


# For each operator, the first opset that needs no adapter, and the adapter.
Adapters = dict[str, tuple[int, Callable[[Edit], None]]]
_REDUCTIONS_CHANGED_AT_18 = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")

ADAPTERS: Adapters = {
    "BatchNormalization": (14, _batch_normalization),
    "Dropout": (12, _dropout),
    "Pad": (11, _to_inputs("pads")),
    **{f"Reduce{kind}": (18, _to_inputs("axes")) for kind in _REDUCTIONS_CHANGED_AT_18},
    "ReduceSum": (13, _to_inputs("axes")),
    "Resize": (13, _resize),
    "RoiAlign": (16, _roi_align),
    "Scan": (9, _scan),
    "Scatter": (18, _scatter),
    "Slice": (10, _to_inputs("starts", "ends", "axes")),
    "Split": (18, _split),
    "Squeeze": (13, _to_inputs("axes")),
    "TopK": (10, _to_inputs("k")),
    "Unsqueeze": (13, _to_inputs("axes")),
    "Upsample": (18, _upsample),
}
# These write a plainer graph where they know the type or the rank of the first input.
TYPED_ADAPTERS: Adapters = {
    "Clip": (11, _clip),
    "Hardmax": (13, _softmax),
    "LogSoftmax": (13, _softmax),
    "Pad": (11, _pad_value),
    "Softmax": (13, _softmax),
}
