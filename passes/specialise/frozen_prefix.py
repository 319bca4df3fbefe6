"""Splits off the part of a model that training never changes, so that its results can be cached.

Precondition: nothing in it is random or mixes examples, and each result has a fixed shape for an example.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.extract import snapshot
from onnx_autodiff.compiler.graph.graphs import needed_nodes, operands, prune, redirect, subgraphs
from onnx_autodiff.compiler.graph.op_sets import ELEMENTWISE, RESHAPES
from onnx_autodiff.compiler.shapes.axes import axes_in, nominal
from onnx_autodiff.compiler.shapes.facts import declare, facts_of, input_facts
from onnx_autodiff.compiler.shapes.sizes import Size, exact_quotient, name_of
from onnx_autodiff.passes.base.results import FrozenPrefix

_COSTLY = ("Conv", "ConvTranspose", "Gemm", "MatMul", "MatMulNBits", "QLinearConv", "QLinearMatMul")
# With the batch on axis 0 of what they read and give, and on no other, these cannot mix examples.
_BY_EXAMPLE = (
    *ELEMENTWISE,
    *RESHAPES,
    *_COSTLY,
    *("AveragePool", "DepthToSpace", "DequantizeLinear", "Dropout", "Expand", "GlobalAveragePool"),
    *("GlobalMaxPool", "GroupNormalization", "InstanceNormalization", "LRN", "MaxPool", "QuantizeLinear"),
    *("ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum", "ReduceSumSquare", "Resize", "Transpose"),
)
# The same, unless their `axis`, with this default, is the first.
_ALONG_AXIS = {
    "Concat": 0,
    "Split": 0,
    "Gather": 0,
    "LayerNormalization": -1,
    "LogSoftmax": -1,
    "Softmax": -1,
}
_ALONG_AXIS |= {"RMSNormalization": -1, "LpNormalization": -1}


def split_frozen_prefix(
    context: Context, trained: Collection[ir.Value], pinned: Sequence[ir.Value], targets: Collection[ir.Value]
) -> FrozenPrefix | None:
    """Make inputs of what the `trained` layers read from the frozen ones, and return the model for those."""
    graph = context.model.graph
    live, changing = needed_nodes(graph, [*graph.outputs, *pinned]), {*trained, *targets}
    ports = [x for x in graph.inputs if x not in trained and not x.is_initializer()]
    batch = next((shape[0] for x in ports if (shape := facts_of(x).shape)), 1)
    from_data = set(ports)
    for node in live:
        if not changing.isdisjoint(operands(node)) or context.effects.of_node(node):
            changing.update(node.outputs)
        elif not from_data.isdisjoint(operands(node)):
            from_data.update(node.outputs)
    rest = [node for node in live if not changing.isdisjoint(node.outputs)]
    read = dict.fromkeys([*(x for node in rest for x in operands(node)), *pinned])
    features = [x for x in read if x in from_data and x.producer() is not None]
    frozen = [node for node in needed_nodes(graph, features) if not from_data.isdisjoint(node.outputs)]
    passed = [x for x in read if x in ports]
    if isinstance(batch, int) or not name_of(batch) or not any(node.op_type in _COSTLY for node in frozen):
        return None
    if not all(_is_fixed_for_each(x, batch) and x not in pinned for x in (*features, *passed)):
        return None
    if not all(_keeps_examples_apart(node, batch) for node in frozen):
        return None
    prefix = FrozenPrefix(snapshot(context.model, "frozen", features), [str(x.name) for x in passed], ports)
    graph.outputs[:] = [x for x in graph.outputs if x not in from_data]
    inputs = {x: declare(ir.Value(name=x.name), facts_of(x)) for x in features}
    for feature, port in inputs.items():
        redirect(feature, port)
    prune(graph, pinned)
    graph.inputs[:] = [*inputs.values(), *(x for x in graph.inputs if x in passed or x not in ports)]
    return prefix


def _is_fixed_for_each(value: ir.Value, batch: Size) -> bool:
    facts = facts_of(value)
    first, *others = facts.shape or [1]
    is_tensor = facts.dtype is not None and not facts.containers
    return is_tensor and nominal(first) == nominal(batch) and all(isinstance(size, int) for size in others)


def _keeps_examples_apart(node: ir.Node, batch: Size) -> bool:
    names = {axis.nominal for axis in axes_in(batch)}

    def has_batch(*sizes: Size) -> bool:
        return any(axis.first.nominal in names for axis in axes_in(*sizes))

    def by_example(value: ir.Value) -> bool:
        first, *others = facts_of(value).shape or [1]
        return exact_quotient(nominal(first), nominal(batch)) is not None and not has_batch(*others)

    results, inputs = [y for y in node.outputs if y.uses()], operands(node)
    if node.op_type == "Shape" or all(facts_of(y).entries is not None for y in results):
        return True  # It computes sizes.
    if node.domain not in ("", "com.microsoft") or subgraphs(node):
        return False
    if any(facts_of(x).shape is None for x in (*inputs, *results)):
        return False
    # The batch's size may give a shape, but no values.
    shaping = inputs[1:] if node.op_type in (*RESHAPES, "Expand", "Resize") else []
    shaping = inputs if node.op_type == "ConstantOfShape" else shaping
    if any(has_batch(*facts_of(x).entries or ()) for x in inputs if x not in shaping):
        return False
    batched = [x for x in (*inputs, *results) if has_batch(*facts_of(x).shape or ())]
    if not batched:
        return True
    if not all(map(by_example, [*batched, *results])):
        return False
    return node.op_type in (*_BY_EXAMPLE, "ConstantOfShape") or _spares_first_axis(node, batched)


def _spares_first_axis(node: ir.Node, batched: Collection[ir.Value]) -> bool:
    x, facts = operands(node)[0], input_facts(node)
    if node.op_type == "BatchNormalization":
        return not node.attributes.get_int("training_mode", 0)
    if node.op_type == "Gather" and x not in batched:
        return True
    if node.op_type in _ALONG_AXIS:
        axes = [node.attributes.get_int("axis", _ALONG_AXIS[node.op_type])]
    else:
        listed = dict(enumerate(facts)).get({"Slice": 3, "CumSum": 1, "Pad": 1}.get(node.op_type, -1))
        axes = [] if listed is None or listed.constant is None else listed.constant.ravel().tolist()
    if node.op_type == "Pad":
        return bool(axes) and axes[0] == 0 and not any(node.inputs[3:])
    return bool(axes) and all(axis % (facts_of(x).rank or 1) for axis in axes)
