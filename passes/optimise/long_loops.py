"""Cuts a Loop that collects vectors in a sequence into chunks, which an outer Loop runs one after the other.

onnxruntime copies a sequence's list of tensors in every iteration. With each chunk's vectors joined into one,
that is too little to measure below millions of iterations.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.analysis import placement
from onnx_autodiff.compiler.build import control_flow
from onnx_autodiff.compiler.build.expr import END, INT64, Builder, Expr
from onnx_autodiff.compiler.build.replace import substitute
from onnx_autodiff.compiler.graph.graphs import is_op, prepend, redirect
from onnx_autodiff.compiler.graph.ports import Body, Carried, loop_body
from onnx_autodiff.compiler.shapes.facts import Facts, facts_of
from onnx_autodiff.compiler.shapes.sizes import unknown
from onnx_autodiff.passes.base.results import TrainingModel
from onnx_autodiff.rules.control.tapes import APPENDS, joined

_CHUNK = 256
_FLAG = Facts(ir.DataType.BOOL, ())


def chunk_long_loops(training: TrainingModel) -> None:
    for node in training.nodes:
        if not is_op(node, "Loop"):
            continue
        body = loop_body(node)
        lists = [
            i for i, state in enumerate(body.carried) if _take_mark(state.current) and _is_only_joined(state)
        ]
        trips = body.graph.meta.get("trips")
        if lists and not (isinstance(trips, int) and trips <= _CHUNK):
            _chunk(Builder(training.context, prefix=f"{node.name}/chunks"), node, body, lists)


def _take_mark(state: ir.Value) -> bool:
    return any(reader.metadata_props.pop(APPENDS, None) for reader in state.consumers())


def _is_only_joined(state: Carried) -> bool:
    """A Hessian's backward graph also reads how many vectors there are, and how long each is."""
    readers = () if state.final is None else state.final.consumers()
    return len(state.current.uses()) == 1 and all(is_op(node, "ConcatFromSequence") for node in readers)


def _chunk(op: Builder, node: ir.Node, body: Body, lists: list[int]) -> None:
    given_limit, given_start = [*node.inputs, None][:2]
    limit = op.constant(END) if given_limit is None else op.wrap(given_limit).reshape([])
    start = op.constant(True) if given_start is None else op.wrap(given_start).reshape([])
    initial = [op.wrap(state.initial) for state in body.carried]
    stacks = [facts_of(inner).dtype for _, inner in body.outputs]
    if None in stacks:
        return
    # There is always a first chunk, so that a loop without iterations gives what it gave before.
    inputs = [None, op.constant(True), start, *initial, *(op.SequenceEmpty(dtype=x) for x in stacks)]
    carried = [_FLAG, *(facts_of(state.current).without_data() for state in body.carried)]
    carried += [Facts(dtype, containers=("sequence",)) for dtype in stacks]
    with op.scope("body") as graph:
        ports = [op.placeholder("chunk", x) for x in (Facts(INT64, ()), _FLAG, *carried)]
        index, _, going, *states = ports
        first, count = index * _CHUNK, len(initial)
        starts = [initial[i] if i in lists else x for i, x in enumerate(states[:count])]
        going, *results = _inner_loop(op, node, body, first, op.Min(limit - first, _CHUNK), going, starts)
        for i, collected in enumerate(states):
            if i in lists or i >= count:
                results[i] = op.SequenceInsert(collected, joined(results[i]) if i in lists else results[i])
        graph.inputs.extend(control_flow.declare_numbers(x.value, x.facts) for x in ports)
        for x in going & (limit - first > _CHUNK), going, *results:
            control_flow.add_output(op, x)
    values = [None if x is None else x.value for x in inputs]
    outer = ir.Node("", "Loop", values, [ir.AttrGraph("body", graph)], num_outputs=len(carried))
    finals = op.append(outer, carried)[1:]
    finals[count:] = [op.ConcatFromSequence(x, axis=0) for x in finals[count:]]
    finals = [op.known_as(x, facts_of(old)) for x, old in zip(finals, node.outputs, strict=False)]
    placement.accompany(list(op.graph), node)
    substitute(op, node, finals)


def _inner_loop(
    op: Builder, node: ir.Node, body: Body, first: Expr, trips: Expr, going: Expr, starts: list[Expr]
) -> list[Expr]:
    """Runs the body, which it takes from `node`, from iteration `first` on. It also returns the condition."""
    graph = body.graph
    counter, condition = graph.inputs[0], graph.outputs[0]
    head = Builder(op.context, prefix=f"{node.name}/chunks")
    number = head.wrap(counter) + head.wrap(first.value)
    redirect(counter, number.value)
    addition = number.value.producer()
    assert addition is not None
    addition.replace_input_with(0, counter)
    prepend(graph, head.release())

    tail = Builder(op.context, graph, f"{node.name}/chunks")
    graph.inputs.insert(2, control_flow.declare_numbers(tail.placeholder("going", _FLAG).value, _FLAG))
    control_flow.add_output(tail, tail.wrap(condition).reshape([]))
    graph.outputs.insert(1, graph.outputs.pop())

    facts = [_FLAG, *(facts_of(state.current).without_data() for state in body.carried)]
    for _, inner in body.outputs:
        rank = facts_of(inner).rank
        facts.append(
            Facts(facts_of(inner).dtype, None if rank is None else tuple(unknown() for _ in range(rank + 1)))
        )
    inputs = [x.value for x in (trips, going, going, *starts)]
    inner_loop = ir.Node("", "Loop", inputs, [node.attributes.pop("body")], num_outputs=len(facts))
    return op.append(inner_loop, facts)
