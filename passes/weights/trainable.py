"""Tells the weights worth training from the other constants, as far as the file shows.

The evidence, strongest first: the role that a constant plays, the exporter's tag, its name and its values.
In doubt it is a weight, because leaving one out is worse than training a buffer.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler import limits
from onnx_autodiff.compiler.graph.graphs import OWN_PREFIX, is_op
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.compiler.shapes.inference import constant_tensor
from onnx_autodiff.passes.weights import roles as role
from onnx_autodiff.passes.weights.aliases import is_generated
from onnx_autodiff.passes.weights.buffers import FORMULA, is_folded_number, is_surely_fixed, table_kind
from onnx_autodiff.passes.weights.evidence import PADDLE_PARAMETER, Evidence
from onnx_autodiff.passes.weights.preprocessing import input_statistics, pipeline_steps
from onnx_autodiff.passes.weights.scalars import is_round, is_written_down
from onnx_autodiff.passes.weights.tables import is_noisy

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_TELLING_NAMES = {
    role.STATISTIC: re.compile(r"(running|moving)_(mean|var|variance)$"),
    role.ROTARY: re.compile(r"(inv_freq|(cos|sin)_cached?|freqs_(cis|cos|sin))$"),
    role.MASK: re.compile(r"(^|[./])((attn|attention|causal)_)?mask$"),
    "an SVM's support vectors": re.compile(r"\.support_vectors$"),
    # skl2onnx's names for the 1 of `1 - p`, and the -1 of a binary classifier's other score.
    FORMULA: re.compile(r"^(unity|negate)\d*$"),
}
_PARAMETER_NAME = re.compile(r"(weight|bias)$")
_MASKING = -100.0  # Added to a logit, this much or less hides it.
_LARGEST_EPSILON = 1e-3
_UNUSED_BIAS = "the zero bias of a fixed layer"


@dataclass(frozen=True)
class Verdict:
    trained: bool
    # Why it is left out or, if it is trained, why that may be wrong.
    reason: str | None = None


def classify_weights(model: ir.Model) -> dict[ir.Value, str | None]:
    """Return each float initializer in file order, with the reason not to train it, or None."""
    return {value: None if x.trained else x.reason for value, x in judge_weights(model).items()}


def judge_weights(model: ir.Model) -> dict[ir.Value, Verdict]:
    """Return the verdict on each float initializer, in file order."""
    signature = model.graph.metadata_props.get(_SIGNATURE, "")
    tags = {name: tag for tag, name in re.findall(r": (\w+) target='([^']*)'", signature)}
    constants = {
        value: Evidence(value, tensor, model.functions, value.metadata_props.get(_KIND) or tags.get(name))
        for name, value in model.graph.initializers.items()
        if (tensor := value.const_value) is not None and tensor.dtype.is_floating_point()
    }
    left_out = {value: reason for value, x in constants.items() if (reason := _objection(x))}

    def remaining() -> dict[ir.Value, Evidence]:
        return {value: x for value, x in constants.items() if value not in left_out}

    left_out |= pipeline_steps(model, remaining())
    kinds = {value: kind for value, x in remaining().items() if (kind := table_kind(x))}
    fixed = {value: kind for value, kind in kinds.items() if is_surely_fixed(constants[value], kind)}
    left_out |= fixed
    left_out |= {value: _UNUSED_BIAS for value, x in remaining().items() if _biases_fixed_layers(x, fixed)}
    # A model of nothing but named scalars is a formula whose numbers are to be fitted.
    has_tensors = any(x.tensor.size > 1 for x in remaining().values())
    numbers = [value for value, x in remaining().items() if has_tensors or x.is_anonymous]
    left_out |= {value: FORMULA for value in numbers if is_folded_number(constants[value])}
    left_out |= input_statistics(model, remaining(), fixed)
    return {
        value: Verdict(False, left_out[value])
        if value in left_out
        else Verdict(True, _doubt(x, kinds.get(value)))
        for value, x in constants.items()
    }


def _biases_fixed_layers(x: Evidence, fixed: dict[ir.Value, str]) -> bool:
    """Return whether it is the zero bias that some exporters give a fixed convolution without one."""
    is_added = x.roles == {role.BIAS} and all(index == 2 and n.inputs[1] in fixed for n, index in x.uses)
    return is_added and not x.is_tagged_parameter and not x.values().any()


def _doubt(x: Evidence, kind: str | None) -> str | None:
    if kind is not None:
        return f"it looks like {kind}"
    if x.is_called_parameter:
        return None
    is_flat = sum(size > 1 for size in x.tensor.shape.numpy()) <= 2
    if is_flat and role.becomes_an_angle(x.value, x.functions):
        return "it may hold fixed frequencies"
    if x.in_a_layer or _is_embedding(x) or x.roles == {role.INITIAL} or x.examine(is_noisy):
        return None
    return "it is in no layer, and may be a constant"


def _is_embedding(x: Evidence) -> bool:
    return len(x.tensor.shape) == 2 and any(is_op(node, "Gather") for node in x.value.consumers())


def constants_that_are_weights(model: ir.Model) -> list[ir.Node]:
    """Return the Constant nodes, outside functions, that may be weights. Shapes are not known yet.

    Fixed tables in a weight's role are among them, so that they are listed and `--wrt` can name them.
    """
    is_frozen = not _has_float_initializers(model)
    return [
        node
        for node in model.graph.all_nodes()
        if (tensor := constant_tensor(node)) is not None
        and tensor.dtype.is_floating_point()
        and (x := Evidence(node.outputs[0], tensor, model.functions))
        and (_has_a_weights_role(x, is_frozen) or _is_learned_operand(x, is_frozen))
        and _objection(x) is None
    ]


def _has_a_weights_role(x: Evidence, is_frozen: bool) -> bool:
    if _is_embedding(x) or role.KERNEL in x.roles:
        return True
    is_formula = x.tensor.size == 1 and is_round(float(x.values().item()))
    if is_op(next(iter(x.value.consumers()), None), "Add", "Mul") and (is_formula or not x.is_vector):
        return False
    # A norm without parameters gets constant ones and zeros. Only a frozen model keeps real ones that way.
    if x.roles == {role.NORM} and _is_neutral(x.values()) and not is_frozen:
        return False
    return x.in_a_layer


def _is_learned_operand(x: Evidence, is_frozen: bool) -> bool:
    # Paddle stores every parameter in a Constant node, its scales and shifts of shape [1] too.
    if PADDLE_PARAMETER.search(x.name):
        return True
    is_scalar = x.tensor.size == 1 and x.tensor.dtype.bitwidth > 16 and (is_frozen or not x.is_anonymous)
    is_affine = bool(x.uses) and all(is_op(node, "Mul", "Add") for node, _ in x.uses)
    return is_scalar and is_affine and not is_written_down(float(x.values().item()))


def _has_float_initializers(model: ir.Model) -> bool:
    return any(x.dtype is not None and x.dtype.is_floating_point() for x in model.graph.initializers.values())


def _objection(x: Evidence) -> str | None:
    """Return what rules a constant out, whatever the rest of the model holds."""
    name, roles, tensor = x.name, x.roles, x.tensor
    if name.startswith(OWN_PREFIX):
        return "a constant of an earlier compile"
    if tensor.dtype.bitwidth < 16:
        return "a quantized weight"
    if len(tensor.shape) == 0 and not x.is_tagged_parameter:
        return "a rank-0 constant"
    if roles and roles.issubset(role.FIXED_ROLES):
        return next(fixed for fixed in role.FIXED_ROLES if fixed in roles)
    if x.is_tagged_parameter:
        return None
    if tensor.size == 0:
        return "empty"
    # Exporters merge equal tensors, so a fresh norm's scale may go by the name of a running variance.
    if not (role.STATISTIC in roles and role.NORM in roles):
        if told := next((reason for reason, pattern in _TELLING_NAMES.items() if pattern.search(name)), None):
            return told
        if x.tag in ("BUFFER", "CONSTANT_TENSOR"):
            return "tagged by the exporter as no parameter"
    if x.is_vector and _are_frequencies(x):
        return role.ROTARY
    if role.KERNEL in roles or tensor.size > limits.MAX_CONSTANT_ELEMENTS:
        return None
    return _objection_to_values(x.value, x.values(), roles)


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
    if values.size == 1 and roles.isdisjoint(role.WEIGHT_ROLES) and is_round(first):
        is_epsilon = roles == {role.ADDEND} and 0 < first <= _LARGEST_EPSILON
        is_setting = roles <= {role.FILL, role.EXPONENT} and "." not in name
        return FORMULA if is_generated(name) or is_epsilon or is_setting else None
    return None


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
    """Return whether the first column is the sine or cosine of the row's number, as in a position table."""
    column = values.reshape(-1, values.shape[-1])[:, 0]
    positions = np.arange(len(column))
    return len(column) > 2 and any(np.allclose(column, f(positions), atol=1e-3) for f in (np.sin, np.cos))


def _are_frequencies(x: Evidence) -> bool:
    """Return whether these are rotary frequencies.

    They fall from exactly 1, unlike the weights of a sine layer.
    """
    if not 1 < x.tensor.size <= limits.MAX_CONSTANT_ELEMENTS or not role.becomes_an_angle(
        x.value, x.functions
    ):
        return False
    values = x.values().ravel()
    return bool(values[0] == 1 and values[-1] > 0 and (np.diff(values) < 0).all())
