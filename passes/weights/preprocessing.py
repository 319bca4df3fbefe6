"""Finds the constants that prepare a model's input: they were measured on the data, and not learned."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping

import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import is_op, operands
from onnx_autodiff.passes.weights import roles as role
from onnx_autodiff.passes.weights import tables
from onnx_autodiff.passes.weights.evidence import Evidence
from onnx_autodiff.passes.weights.scalars import is_written_down

_PIPELINE = "a fixed step of a scikit-learn pipeline"
_STATISTICS = "an input's mean or deviation"

# The tensors that attributes became, and skl2onnx's names for those that it stores as tensors.
_COEFFICIENTS = re.compile(r"(\.coefficients|^coef(ficient)?)[\d_]*$")
_INTERCEPTS = re.compile(r"(\.intercepts|\.rho|^intercepts?)[\d_]*$")
_PCA = re.compile(r"(transform_matrix|mean|explained_variance)\d*$")
_STATISTICS_NAME = re.compile(r"(^|[._/])(means?|std(dev)?s?|variance|rescaling|normalization)([._/:\d]|$)")
_LAYERS = (*role.LINEAR, "LSTM", "GRU", "RNN")
_NETWORK = (
    "Conv",
    "LSTM",
    "GRU",
    "RNN",
    "Relu",
    "LeakyRelu",
    "Elu",
    "Gelu",
    "Erf",
    "Tanh",
    "Sigmoid",
    "Softmax",
)
_AFFINE = ("Add", "Sub", "Mul", "Div")
_MOST_COLOURS = 4
_CONVERTER = "skl2onnx"

Weights = Mapping[ir.Value, Evidence]


def pipeline_steps(model: ir.Model, weights: Weights) -> dict[ir.Value, str]:
    """Return the `weights` of the scaler, the PCA and the like around a scikit-learn model."""
    coefficients = [x for x in weights.values() if _COEFFICIENTS.search(x.name)]
    others = [x for x in weights.values() if not (_COEFFICIENTS.search(x.name) or _INTERCEPTS.search(x.name))]
    is_converted = model.producer_name == _CONVERTER
    estimators = [node for x in coefficients if is_converted or "." in x.name for node, _ in x.uses]
    estimators += [node for node in model.graph if node.op_type.startswith("TreeEnsemble")]
    before = _ancestors(estimators)
    if is_converted:
        steps = [x for x in others if coefficients or x.value in before or _PCA.match(x.name)]
    elif any(is_op(value.producer(), *_NETWORK) for value in before):
        steps = []  # A network may end in such an operator.
    else:
        steps = [x for x in others if x.value in before and not x.is_called_parameter]
    return {x.value: _PIPELINE for x in steps}


def _ancestors(nodes: Iterable[ir.Node]) -> set[ir.Value]:
    pending, found = [value for node in nodes for value in operands(node)], set()
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending.extend(() if (node := value.producer()) is None else operands(node))
    return found


def input_statistics(model: ir.Model, weights: Weights, fixed: Collection[ir.Value]) -> dict[ir.Value, str]:
    """Return the `weights` that standardise the data before anything learned, past any `fixed` tables."""
    data = {x for x in model.graph.inputs if not x.is_initializer()}
    # The initializers that each value outside the data's path is computed from.
    sources = {x: {x} for x in model.graph.initializers.values()}
    found: dict[ir.Value, str] = {}
    standardised: dict[ir.Value, ir.Node] = {}
    for node in model.graph.all_nodes():
        inputs = [x for x in node.inputs if x is not None]
        read = {source for x in inputs for source in sources.get(x, ())}
        if all(x in sources for x in inputs) or is_op(node, "Shape", "Size"):
            sources.update(dict.fromkeys(node.outputs, read))
        elif all(x in data or x in sources for x in inputs):
            learned = [weights[x] for x in read if x in weights]
            is_step = is_op(node, *_AFFINE) and len(learned) == 1
            is_scaler = is_step and model.producer_name == _CONVERTER and learned[0].is_vector
            if is_scaler or (is_step and _standardises(learned[0], node, standardised)):
                found[learned[0].value] = _STATISTICS
                standardised[node.outputs[0]] = node
            elif learned or (is_op(node, *_LAYERS) and read.isdisjoint(fixed)):
                continue
            data.update(node.outputs)
    return found


def _standardises(x: Evidence, node: ir.Node, standardised: Mapping[ir.Value, ir.Node]) -> bool:
    if x.is_called_parameter or x.in_a_layer:
        return False
    if _STATISTICS_NAME.search(x.name):
        return _leads_to_a_layer(node, through=None)
    if not x.is_vector:
        return False
    if not _leads_to_a_layer(node, through=_AFFINE):  # A front end may still weigh its frequencies.
        return not x.is_module_attribute and x.examine(tables.is_monotonic) and _leads_to_a_layer(node, None)
    values = x.values()
    earlier = next((standardised[value] for value in operands(node) if value in standardised), None)
    if is_op(node, "Sub") or (is_op(node, "Add") and is_op(earlier, "Mul", "Div")):
        return True
    if is_op(node, "Div") or (is_op(node, "Mul") and is_op(earlier, "Sub", "Add")):
        return bool(values.min() > 0)
    # A learned scale starts at 1 and a learned shift at 0, and neither stays round.
    if values.size > _MOST_COLOURS or (values == is_op(node, "Mul")).all():
        return False
    if is_op(node, "Add"):
        return bool(values.max() < 0) and all(map(is_written_down, values.ravel().tolist()))
    low, high = values.min(), values.max()
    is_far = values.size > 1 and (low > 2 or high < 0.1)
    return bool(0 < high < 1.5 * low) and (is_far or all(map(is_written_down, values.ravel().tolist())))


def _leads_to_a_layer(start: ir.Node, through: tuple[str, ...] | None) -> bool:
    """Return whether `start` feeds a layer through rearrangements and these operators (None: any)."""
    reached, seen = [start], {start}
    for node in reached:
        readers = [x for x in node.successors() if x not in seen]
        if any(is_op(x, *_LAYERS) or x.domain for x in readers):
            return True
        seen.update(readers)
        reached += [x for x in readers if through is None or is_op(x, *through, *role.MOVING)]
    return False
