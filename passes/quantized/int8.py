"""`--precision int8`: products by frozen float32 weights run in integers, forward and backward.

Weights are rounded to 7 bits, so that u8s8 cannot saturate, with a scale for each column. Each row of the
activations has a scale of its own. The forward pass first spreads their outliers with a Hadamard rotation.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.registry import Grads, Rule
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import FLOAT, Builder, Expr
from onnx_autodiff.compiler.build.replace import substitute
from onnx_autodiff.compiler.graph.functions import define
from onnx_autodiff.compiler.graph.graphs import OWN_PREFIX, all_nodes, is_op, operands, subgraphs
from onnx_autodiff.compiler.shapes.facts import Array, Facts, facts_of, record
from onnx_autodiff.passes.base.storage import values_of

DOMAIN = "autodiff.int8"
# On a call: the name of the weight that it stands for, and whether it multiplies by its transpose.
_WEIGHT, _TRANSPOSED = "autodiff.weight", "autodiff.transposed"
_BLOCK, _LARGEST, _LEAST_SCALE = 32, 63, 1e-30
# For a narrower layer, quantizing the activations costs more than it saves.
_NARROWEST = 64
Matrix = Callable[[], Array]


def multiply_in_integers(context: Context, trained: Collection[ir.Value]) -> None:
    """A layer that no other follows stays in float32: rounding a head alone gives a cosine of 0.92."""
    graph, layers, followed = context.model.graph, [], set[ir.Value]()
    for node in reversed(graph):
        is_followed = not followed.isdisjoint(node.outputs)
        if is_followed and _has_frozen_weight(node, trained):
            layers.append(node)
        if (
            is_followed
            or subgraphs(node)
            or (is_op(node, "Gemm", "MatMul") and operands(node)[1].is_initializer())
        ):
            followed.update(operands(node))
    if not layers:
        context.warn("--precision int8 finds no product by a frozen float32 weight, and so changes nothing")
        return
    functions = {rotates: _function(context, rotates=rotates) for rotates in (True, False)}
    for node in layers:
        op = Builder(context, prefix=str(node.name))
        x, weight, *bias = map(op.wrap, operands(node))
        is_transposed = bool(node.attributes.get_int("transB", 0))
        rotates = not _sizes(weight.value, is_transposed)[0] % _BLOCK
        y = _call(op, functions[rotates], x, weight.value, is_transposed, rotates=rotates)

        def rule(
            s: Site, g: Expr, x: Expr, *_: Expr, w: ir.Value = weight.value, t: bool = is_transposed
        ) -> Grads:
            yield x, _call(s.op, functions[False], g, w, not t, rotates=False).shaped_as(x)

        call = y.value.producer()
        assert call is not None
        context.supply(call, Rule(rule, reduces=True))
        substitute(op, node, [y + bias[0] if bias else y])


def has_integer_products(model: ir.Model) -> bool:
    return any(domain == DOMAIN for domain, _, _ in model.functions)


def restore_products(model: ir.Model, weights: Mapping[str, ir.TensorProtocol]) -> None:
    """Turn the calls back into float products: by `weights`, or else by what the forward pass has of them."""
    graph, restored = model.graph, dict[str, ir.Value]()
    for node in [x for x in all_nodes(model) if x.domain == DOMAIN]:
        name, is_transposed = node.metadata_props[_WEIGHT], _TRANSPOSED in node.metadata_props
        if name not in restored:
            _, codes, scales = operands(node)
            rounded = functools.partial(_dequantized, codes, scales, "Rotated" in node.op_type, is_transposed)
            shape = _sizes(codes, is_transposed)
            is_known = name in weights and tuple(weights[name].shape.numpy()) == shape
            tensor = weights[name] if is_known else _lazy(rounded, FLOAT, shape)
            restored[name] = ir.Value(name=f"{OWN_PREFIX}restored/{name}", const_value=tensor)
            restored[name].dtype, restored[name].shape = FLOAT, ir.Shape(shape)
            graph.register_initializer(restored[name])
        node.resize_inputs(2)
        node.replace_input_with(1, restored[name])
        node.domain, node.op_type = ("com.microsoft", "FusedMatMul") if is_transposed else ("", "MatMul")
        if is_transposed:
            node.attributes.add(ir.AttrInt64("transB", 1))
    model.opset_imports.setdefault("com.microsoft", 1)
    for identifier in [x for x in model.functions if x[0] == DOMAIN]:
        del model.functions[identifier]
    for name in [name for name, x in graph.initializers.items() if not (x.uses() or x.is_graph_input())]:
        del graph.initializers[name]


def _has_frozen_weight(node: ir.Node, trained: Collection[ir.Value]) -> bool:
    settings = {name: x.value for name, x in node.attributes.items() if name != "transB"}
    is_plain = all(value == (name != "transA") for name, value in settings.items())
    if not is_op(node, "Gemm", "MatMul") or not is_plain:
        return False
    x, weight = operands(node)[:2]
    shape = facts_of(weight).static_shape or ()
    is_frozen = weight.is_initializer() and not weight.is_graph_input() and weight not in trained
    is_wide = len(shape) == 2 and min(shape) >= _NARROWEST
    return is_frozen and is_wide and weight.dtype == FLOAT and (facts_of(x).rank or 0) > 1


def _function(context: Context, *, rotates: bool) -> ir.Function:
    op = Builder(context, prefix="int8")
    kinds = {"x": Facts(FLOAT), "codes": Facts(ir.DataType.INT8), "scales": Facts(FLOAT)}
    x, codes, scales = ports = [op.placeholder(f"int8/{name}", facts) for name, facts in kinds.items()]
    if rotates:
        x = op.Reshape(op.Reshape(x, [-1, _BLOCK]) @ op.constant(_hadamard()), op.Shape(x), allowzero=1)
    peak = op.Max(op.ReduceMax(op.Abs(x), [-1]), _LEAST_SCALE)
    steps, scale, zero = op.multi("DynamicQuantizeLinear", 3, x / peak)
    y = op.Cast(op.MatMulInteger(steps, codes, zero), to=FLOAT) * (scale * scales) * peak
    op.graph.inputs.extend(port.value for port in ports)
    op.graph.outputs.append(y.value)
    op.graph.opset_imports[""], op.graph.name = op.opset, "int8"
    context.model.opset_imports.setdefault(DOMAIN, 1)
    return define(context.model, DOMAIN, "RotatedProduct" if rotates else "Product", op.graph)


def _call(
    op: Builder, function: ir.Function, x: Expr, weight: ir.Value, transposed: bool, *, rotates: bool
) -> Expr:
    """Multiply by the weight or its transpose. It is read and rounded only as the model is written."""
    _, outputs = shape = _sizes(weight, transposed)
    rounded: dict[str, Array] = {}

    def take(role: str) -> Array:
        if role not in rounded:
            rounded["codes"], rounded["scales"] = _rounded(weight, transposed, rotates)
        return rounded.pop(role)

    tensors = (
        _lazy(lambda: take("codes"), ir.DataType.INT8, shape),
        _lazy(lambda: take("scales"), FLOAT, (outputs,)),
    )
    stored = []
    for role, tensor in zip(("codes", "scales"), tensors, strict=True):
        value = ir.Value(
            name=op.context.names.fresh(f"{OWN_PREFIX}int8/{weight.name}/{role}"), const_value=tensor
        )
        value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
        record(value, Facts(tensor.dtype, tuple(tensor.shape.numpy())))
        op.context.model.graph.register_initializer(value)
        stored.append(value)
    notes = {_WEIGHT: str(weight.name)} | ({_TRANSPOSED: "true"} if transposed else {})
    node = ir.Node(DOMAIN, function.name, [x.value, *stored], metadata_props=notes)
    return op.append(node, [x.facts.without_axis(x.rank - 1).with_axis(x.rank - 1, outputs)])[0]


def _rounded(weight: ir.Value, transposed: bool, rotates: bool) -> tuple[Array, Array]:
    matrix = values_of(weight).T if transposed else values_of(weight)
    matrix = _rotated(matrix) if rotates else matrix
    scales = np.maximum(np.maximum(matrix.max(0), -matrix.min(0)) / _LARGEST, np.float32(_LEAST_SCALE))
    steps = matrix / scales
    return np.rint(steps, out=steps).astype(np.int8, order="C"), scales


def _dequantized(codes: ir.Value, scales: ir.Value, rotated: bool, transposed: bool) -> Array:
    matrix = values_of(codes) * values_of(scales)
    matrix = _rotated(matrix) if rotated else matrix
    return np.ascontiguousarray(matrix.T if transposed else matrix)


def _rotated(matrix: Array) -> Array:
    """The rotation is its own inverse."""
    return np.reshape(_hadamard() @ matrix.reshape(-1, _BLOCK, matrix.shape[1]), matrix.shape)


def _hadamard() -> Array:
    signs = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (_BLOCK.bit_length() - 1))
    return np.asarray(signs / np.sqrt(_BLOCK), np.float32)


def _sizes(matrix: ir.Value, transposed: bool) -> tuple[int, ...]:
    assert matrix.const_value is not None
    return tuple(matrix.const_value.shape.numpy())[:: -1 if transposed else 1]


def _lazy(compute: Matrix, dtype: ir.DataType, shape: tuple[int, ...]) -> Any:
    return ir.LazyTensor(lambda: ir.Tensor(compute()), dtype, ir.Shape(shape))
