"""Tells the weights worth training from the other constants, as far as the file shows.

The evidence, strongest first: the part that a constant plays, the exporter's tag, its name and its values.
In doubt it is a weight, because leaving one out is worse than training a buffer.
"""

from __future__ import annotations

import math
import re

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler import limits
from onnx_autodiff.compiler.graphs import OWN_PREFIX, is_op
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.compiler.shapes.inference import constant_tensor
from onnx_autodiff.passes.choosing import roles as role
from onnx_autodiff.passes.choosing.aliases import is_generated

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_TELLING_NAMES = {
    role.STATISTIC: re.compile(r"(running|moving)_(mean|var|variance)$"),
    role.ROTARY: re.compile(r"(inv_freq|(cos|sin)_cached?|freqs_(cis|cos|sin))$"),
    role.MASK: re.compile(r"(^|[./])((attn|attention|causal)_)?mask$"),
    "an SVM's support vectors": re.compile(r"\.support_vectors$"),
    # skl2onnx's names for the 1 of `1 - p`, and the -1 of a binary classifier's other score.
    "a scalar of a formula": re.compile(r"^(unity|negate)\d*$"),
}
_PARAMETER_NAME = re.compile(r"(weight|bias)$")
_MASKING = -100.0  # Added to a logit, this much or less hides it.
_LARGEST_EPSILON = 1e-3


def classify_weights(model: ir.Model) -> dict[ir.Value, str | None]:
    """Each float initializer in file order, with the reason not to train it, or None."""
    signature = model.graph.metadata_props.get(_SIGNATURE, "")
    kinds = {name: kind for kind, name in re.findall(r": (\w+) target='([^']*)'", signature)}
    return {
        value: _objection(model, value, tensor, value.metadata_props.get(_KIND) or kinds.get(name))
        for name, value in model.graph.initializers.items()
        if (tensor := value.const_value) is not None and tensor.dtype.is_floating_point()
    }


def constants_that_are_weights(model: ir.Model) -> list[ir.Node]:
    """The Constant nodes, outside functions, that feed a weight's place. Shapes are not known yet."""
    return [
        node
        for node in model.graph.all_nodes()
        if (tensor := constant_tensor(node)) is not None
        and tensor.dtype.is_floating_point()
        and _fills_a_weights_place(model, node.outputs[0], tensor)
        and _objection(model, node.outputs[0], tensor, None) is None
    ]


def _fills_a_weights_place(model: ir.Model, value: ir.Value, tensor: ir.TensorProtocol) -> bool:
    if len(tensor.shape) == 2 and any(is_op(node, "Gather") for node in value.consumers()):
        return True
    roles = role.roles_of(value, model.functions)
    if role.KERNEL in roles:
        return True
    is_vector = tensor.size in tensor.shape.numpy()
    is_formula = tensor.size == 1 and _is_formula(float(_values(tensor).item()))
    if is_op(next(iter(value.consumers()), None), "Add", "Mul") and (is_formula or not is_vector):
        return False
    # A norm without parameters gets constant ones and zeros. Only a frozen model keeps real ones that way.
    if roles == {role.NORM} and _is_neutral(_values(tensor)) and _has_float_initializers(model):
        return False
    return not roles.isdisjoint({*role.WEIGHT_PLACES, role.INSTANCE_NORM})


def _has_float_initializers(model: ir.Model) -> bool:
    return any(x.dtype is not None and x.dtype.is_floating_point() for x in model.graph.initializers.values())


def _objection(model: ir.Model, value: ir.Value, tensor: ir.TensorProtocol, kind: str | None) -> str | None:
    name, roles = value.name or "", role.roles_of(value, model.functions)
    if name.startswith(OWN_PREFIX):
        return "a constant of an earlier compile"
    if tensor.dtype.bitwidth < 16:
        return "a quantized weight"
    if len(tensor.shape) == 0 and kind != "PARAMETER":
        return "a rank-0 constant"
    if roles and roles.issubset(role.FIXED_PLACES):
        return next(place for place in role.FIXED_PLACES if place in roles)
    if kind == "PARAMETER":
        return None
    if tensor.size == 0:
        return "empty"
    # Exporters merge equal tensors, so a fresh norm's scale may go by the name of a running variance.
    if not (role.STATISTIC in roles and role.NORM in roles):
        if told := next((reason for reason, pattern in _TELLING_NAMES.items() if pattern.search(name)), None):
            return told
        if kind in ("BUFFER", "CONSTANT_TENSOR"):
            return "tagged by the exporter as no parameter"
    if tensor.size in tensor.shape.numpy() and _are_frequencies(model, value, tensor):
        return role.ROTARY
    if role.KERNEL in roles or tensor.size > limits.MAX_CONSTANT_ELEMENTS:
        return None
    return _objection_to_values(value, _values(tensor), roles)


def _objection_to_values(value: ir.Value, values: Array, roles: set[str]) -> str | None:
    name, first = value.name or "", float(values.flat[0])
    if _is_mask(values):
        return role.MASK
    if _PARAMETER_NAME.search(name):
        return None
    if _is_sinusoid(values):
        return role.ROTARY
    if (values != first).any():
        return None
    if _is_neutral(values) and _stands_in_for_a_parameter(value, roles):
        return "the ones or zeros of a norm without parameters"
    if roles == {role.INITIAL} and first == 0 and is_generated(name):
        return "zeros to start from"
    if values.size == 1 and roles.isdisjoint(role.WEIGHT_PLACES) and _is_formula(first):
        is_epsilon = roles == {role.ADDEND} and 0 < first <= _LARGEST_EPSILON
        is_setting = roles <= {role.FILL, role.EXPONENT} and "." not in name
        return "a scalar of a formula" if is_generated(name) or is_epsilon or is_setting else None
    return None


def _values(tensor: ir.TensorProtocol) -> Array:
    values = tensor.numpy().astype(np.float64)
    if isinstance(tensor, ir.ExternalTensor):
        tensor.release()  # Or each would keep a file descriptor open.
    return values


def _is_neutral(values: Array) -> bool:
    return bool((values == 0).all() or (values == 1).all())


def _stands_in_for_a_parameter(value: ir.Value, roles: set[str]) -> bool:
    name, readers = value.name or "", value.consumers()
    if roles == {role.INSTANCE_NORM}:
        # GroupNorm is exported as an InstanceNormalization of a reshaped input, with the weights after it.
        inputs = [node.inputs[0] for node in readers]
        return is_generated(name) or all(x is not None and is_op(x.producer(), "Reshape") for x in inputs)
    # The dynamo exporter keeps the name of a parameter that goes straight into a norm.
    is_direct = all(node.op_type.endswith("Normalization") for node in readers)
    return roles == {role.NORM} and is_direct and name.startswith("val_")


def _is_mask(values: Array) -> bool:
    if np.isinf(values).any():
        return True
    lowest = values.min()
    if lowest <= _MASKING:
        return bool(np.isin(values, (0, lowest)).all())
    if values.ndim < 2 or min(values.shape[-2:]) < 3:
        return False
    lower = np.tri(*values.shape[-2:])
    return bool((values == lower).all() or (values == 1 - lower).all())


def _is_sinusoid(values: Array) -> bool:
    """Whether the first column is the sine or the cosine of the row's number, as in a position table."""
    column = values.reshape(-1, values.shape[-1])[:, 0]
    positions = np.arange(len(column))
    return len(column) > 2 and any(np.allclose(column, f(positions), atol=1e-3) for f in (np.sin, np.cos))


def _are_frequencies(model: ir.Model, value: ir.Value, vector: ir.TensorProtocol) -> bool:
    """Rotary frequencies fall from exactly 1, which tells them from the weights of a sine layer."""
    if not 1 < vector.size <= limits.MAX_CONSTANT_ELEMENTS or not role.becomes_an_angle(
        value, model.functions
    ):
        return False
    values = _values(vector).ravel()
    return bool(values[0] == 1 and values[-1] > 0 and (np.diff(values) < 0).all())


def _is_formula(number: float) -> bool:
    """Whether a number was written down and not learned: three digits at most, or the like of 1 / sqrt(n)."""
    if not 0.01 < abs(number) < 100:
        return not abs(number) < 1e30 or _rounds_to(number, float(f"{number:.3g}"))
    square = max(number**2, number**-2)
    return _rounds_to(number, float(f"{number:.3g}")) or _rounds_to(square, round(square))


def _rounds_to(number: float, exact: float) -> bool:
    return math.isclose(number, exact, rel_tol=2 * float(np.finfo(np.float32).eps))
