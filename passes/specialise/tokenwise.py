"""Token-wise nodes, which treat each [example, position] by itself, and so can run on any choice of them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.registry import Grads, Rule
from onnx_autodiff.compiler.build.expr import INT64, Builder, Expr
from onnx_autodiff.compiler.build.workspace import Workspace
from onnx_autodiff.compiler.graph.graphs import is_op, operands, operator_name, redirect, replace_input
from onnx_autodiff.compiler.graph.op_sets import ELEMENTWISE
from onnx_autodiff.compiler.shapes.facts import Facts, facts_of, input_facts

PRODUCTS = ("MatMul", "MatMulBnb4", "MatMulNBits")
_MICROSOFT = "com.microsoft::{}".format
# Elementwise but for the last axis, over which they normalise.
_NORMS = tuple(map(_MICROSOFT, ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")))
_FUSED = tuple(map(_MICROSOFT, ("BiasGelu", "FastGelu", "Gelu", "QuickGelu")))
_BY_WEIGHTS = ("MatMul", *map(_MICROSOFT, ("MatMulNBits", "MatMulBnb4")))
# They work along their `axis`, or from it on, and this is its default.
_ALONG_AXIS = dict.fromkeys(
    ("LayerNormalization", "LogSoftmax", "RMSNormalization", "SimplifiedLayerNormalization", "Softmax"), -1
) | {"Concat": 0, "Split": 0}
_REDUCTIONS = ("ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum", "ReduceSumSquare")


def token_operands(node: ir.Node) -> list[ir.Value] | None:
    """Return the operands that have the result's tokens on their first two axes, if the node is token-wise.

    Every other operand is then provably the same for all tokens.
    """
    name, result = operator_name(node), facts_of(node.outputs[0]).shape
    shapes = [None if facts is None else facts.shape for facts in input_facts(node)]
    if result is None or len(result) < 3 or not all(isinstance(size, int) for size in result[2:]):
        return None
    given = [(x, shape) for x, shape in zip(node.inputs, shapes, strict=True) if x is not None]
    if any(shape is None for _, shape in given):
        return None
    tokens = [x for x, shape in given if shape and shape[:2] == result[:2]]
    if name in ("Gather", _MICROSOFT("GatherBlockQuantized")):
        is_lookup = not (node.attributes.get_int("axis", 0) or node.attributes.get_int("gather_axis", 0))
        return tokens if is_lookup and tokens == [node.inputs[1]] and len(shapes[1] or ()) == 2 else None
    if not tokens or any(
        len(_features(facts_of(x))) != len(result) - 2 or facts_of(x).rank != len(result) for x in tokens
    ):
        return None
    if name in _BY_WEIGHTS:
        return (
            tokens if tokens == [node.inputs[0]] and (name != "MatMul" or len(shapes[1] or ()) == 2) else None
        )
    # What is not broadcast along the tokens, such as a table of positions, ties a token to its place.
    others = [shape or () for x, shape in given if x not in tokens]
    if any(size != 1 for shape in others for size in shape[: max(len(shape) + 2 - len(result), 0)]):
        return None
    if name in (*ELEMENTWISE, *_FUSED, *_NORMS):
        return tokens
    axes = _axes_of(node)
    return tokens if axes and all(axis % len(result) >= 2 for axis in axes) else None


def _axes_of(node: ir.Node) -> list[int]:
    name = operator_name(node)
    if name in _ALONG_AXIS:
        return [node.attributes.get_int("axis", _ALONG_AXIS[name])]
    is_reduction = name in _REDUCTIONS and node.attributes.get_int("keepdims", 1) != 0
    listed = dict(enumerate(input_facts(node))).get(1 if is_reduction else 3 if name == "Slice" else -1)
    return [] if listed is None or listed.constant is None else listed.constant.ravel().tolist()


def serving_only(reader: ir.Node, index: int, live: Sequence[ir.Node]) -> list[ir.Node]:
    """Return the token-wise nodes of `live` whose values reach nothing but one input of `reader`."""
    everything, found = set(live), {reader: [operands(reader)[index]]}
    for node in reversed(live):
        readers = [(use, y) for y in node.outputs for use in y.consumers() if use in everything]
        readers = [(use, y) for use, y in readers if not is_op(use, "Shape")]
        is_private = readers and all(y in found.get(use, ()) for use, y in readers)
        if is_private and not _is_captured(node) and (tokens := token_operands(node)) is not None:
            found[node] = tokens
    return list(found)[:0:-1]


def _is_captured(node: ir.Node) -> bool:
    return any(use.graph is not node.graph for y in node.outputs for use in y.consumers())


class Packed:
    """Copies of token-wise nodes that run on chosen tokens. `pack` chooses them from any other tensor."""

    def __init__(self, pack: Callable[[Expr], Expr]) -> None:
        self._pack = pack
        self.values: dict[ir.Value, Expr] = {}

    def read(self, op: Builder, value: ir.Value) -> Expr:
        if value not in self.values:
            self.values[value] = self._pack(op.wrap(value))
        return op.wrap(self.values[value].value)

    def copy(self, op: Builder, node: ir.Node) -> None:
        tokens = token_operands(node) or []
        inputs = [self.read(op, x).value if x is not None and x in tokens else x for x in node.inputs]
        outputs = [ir.Value(name=y.name and op.context.names.fresh(f"{y.name}/packed")) for y in node.outputs]
        name = op.context.node_names.fresh(f"{node.name}/packed")
        copy = ir.Node(
            node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs, name=name
        )
        lead = self.values[tokens[0]].facts.shape or ()
        facts = [replace(x, shape=x.shape and (*lead[:2], *x.shape[2:])) for x in map(facts_of, node.outputs)]
        self.values.update(zip(node.outputs, op.append(copy, facts), strict=True))


def take_tokens(x: Expr, places: Expr) -> Expr:
    """Return the tokens at `places`, which count through all examples. The result starts with their axes."""
    return x.reshape([-1, *_features(x.facts)]).take(places)


def places_of(is_chosen: Expr, ids: Expr) -> tuple[Expr, Expr]:
    """Return the chosen tokens as [1, tokens], and in the shape of `ids` each token's place among them.

    That of any other is -1, where `with_zeros` has its zeros.
    """
    op, ones = ids.op, is_chosen.cast(INT64)
    return op.NonZero(is_chosen), op.Reshape(op.CumSum(ones, 0) * ones - 1, op.Shape(ids))


def with_zeros(packed: Expr) -> Expr:
    """Return packed tokens without their first axis, and one more token of zeros behind them."""
    op, features = packed.op, _features(packed.facts)
    return op.concat([packed.reshape([-1, *features]), op.full([1, *features], 0, packed.dtype)])


def with_rule(context: Context, moved: Expr, rule: Callable[..., Grads]) -> Expr:
    """Give a Gather of tokens a rule without a scatter, which would take a tenth of a step."""
    gather = moved.value.producer()
    assert gather is not None
    context.supply(gather, Rule(rule, reduces=True))
    return moved


def run_packed(
    op: Builder,
    nodes: Collection[ir.Node],
    anchor: ir.Value,
    *,
    pack: Callable[[Expr], Expr],
    unpack: Callable[[Expr], Expr],
) -> None:
    """Run token-wise `nodes` on what `pack` chooses, and `unpack` what any other node reads of them."""
    packed, whole = Packed(pack), dict[ir.Value, ir.Value]()
    read_shapes_from(op.context, anchor, nodes)
    for node in list(op.context.model.graph):
        if node in nodes:
            packed.copy(op, node)
        elif not is_op(node, "Shape"):
            for index, x in enumerate(node.inputs):
                if x is not None and x.producer() in nodes:
                    whole[x] = whole.get(x) or unpack(packed.read(op, x)).value
                    replace_input(node, index, whole[x])
        node.prepend(op.release())


def read_shapes_from(context: Workspace, anchor: ir.Value, nodes: Collection[ir.Node]) -> None:
    """Let the Shape nodes that read the results of `nodes` take the tokens' sizes from `anchor`."""
    for y in (y for node in nodes for y in node.outputs):
        for reader in (x for x in y.consumers() if is_op(x, "Shape")):
            own = Builder(context, prefix=str(reader.name))
            whole = own.concat([own.Shape(own.wrap(anchor), end=2), own.pack(_features(facts_of(y)))])
            bounds = (reader.attributes.get_int(*x) for x in (("start", 0), ("end", own.wrap(y).rank)))
            redirect(reader.outputs[0], whole.slice(0, *bounds).value)
            reader.prepend(own.release())


def _features(facts: Facts) -> list[int]:
    """The sizes after the tokens' axes, which are fixed."""
    return [size for size in (facts.shape or ())[2:] if isinstance(size, int)]
