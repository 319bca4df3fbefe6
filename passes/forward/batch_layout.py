"""Where each input of a model takes its examples, and how many at a time."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.load import Source
from onnx_autodiff.compiler.graph.graphs import describe, is_op
from onnx_autodiff.compiler.messages import listing
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.sizes import Size, Sizes, name_of
from onnx_autodiff.passes.base.infer_shapes import annotate
from onnx_autodiff.passes.forward.program import forward_program
from onnx_autodiff.passes.forward.time_axes import RECURRENT, initial_states, sequences_first

_STATE_NAME = re.compile(r"state|hidden|cell|memory|(?<![a-z])[hc](x|n|in)?(?![a-z])", re.IGNORECASE)
_BATCH_NAME = re.compile(r"batch|^(n|b|bs|bsz)$", re.IGNORECASE)
_TIME_NAME = re.compile(r"time|seq|step|frame|len|^[tls]$", re.IGNORECASE)
_WAY_OUT = "Export it with the batch first, or compile it with --optimizer and feed it through Trainer."


@dataclass(frozen=True)
class BatchLayout:
    # The inputs whose batch is not on axis 0, each with its axis.
    axes: dict[str, int] = field(default_factory=dict)
    # The recurrent states. One that the data lacks is zero.
    states: Collection[str] = ()
    # The batch size that the model insists on, if it does.
    fixed_batch: int | None = None
    warnings: Sequence[str] = ()


def find_layout(
    source: Source, options: Options, given: Mapping[str, Sequence[int]], filled: Collection[str] = ()
) -> BatchLayout:
    """Return the layout of a freshly loaded `source`, which this uses up.

    `given` holds the shapes of the data's arrays. The `filled` inputs hold no examples.
    """
    context = forward_program(source, options).context
    graph = context.model.graph
    if context.model.functions:
        opset = context.model.opset_imports[""]
        InlinePass(lambda function: function.opset_imports.get("", opset) == opset)(context.model)
        annotate(context)
    ports = [x for x in graph.inputs if _shape(x) and (x.name in given or not x.is_initializer())]
    ports = [x for x in ports if x.name not in filled]
    axes = {port: axis for port, axis in initial_states(graph).items() if port in ports}
    singles = [port for port in ports if _is_one_example(port, given.get(str(port.name)))]
    axes |= {port: 0 for port in singles if port in axes}
    # What starts a layer from axis 0 may be the real input, as a picture's features are for its caption.
    states = [port for port, axis in axes.items() if axis or _is_named_like_a_state(port)]
    inputs = [port for port in ports if port not in axes]
    if (leader := min(inputs, key=_unlike_a_batch, default=None)) is not None:
        for port in ports:
            if port not in (*axes, *singles) and (axis := _declared_axis(port, leader)):
                axes[port] = axis
                states += [port] if port in inputs and _is_carried(port, graph) else []
    sizes = {port: _shape(port)[axes.get(port, 0)] for port in ports}
    fixed = {port: size for port, size in sizes.items() if isinstance(size, int) and size > 0}
    doubts = _time_major(graph, [port for port in inputs if port not in axes])
    moved = [
        f"'{port.name}' has its batch on axis {axes[port]}, so the examples are fed along that axis."
        for port in inputs
        if port in axes and port not in states
    ]
    # Beside an input for one example, the others may lack the axis.
    if leader in fixed and fixed[leader] == 1:
        fixed = {leader: 1}
    if len(set(fixed.values())) > 1:
        found = listing([f"'{port.name}' has {size}" for port, size in fixed.items()])
        raise AutodiffError(
            f"train puts examples along axis 0, but the model's inputs differ there: {found}. "
            + next(iter(doubts), _WAY_OUT)
        )
    return BatchLayout(
        {str(port.name): axis for port, axis in axes.items() if axis},
        [str(port.name) for port in states],
        next(iter(fixed.values()), None),
        doubts + moved,
    )


def _shape(port: ir.Value) -> Sizes:
    return facts_of(port).shape or ()


def _by_name(port: ir.Value) -> tuple[str | Size, ...]:
    """The shape as it is declared. In the facts, axes of one name are different sizes."""
    return tuple(name_of(size) or size for size in _shape(port))


def _is_one_example(port: ir.Value, given: Sequence[int] | None) -> bool:
    """Whether the data shows that a leading 1 is the batch. A state's array would have that 1 too."""
    shape = _shape(port)
    return given is not None and shape[0] == 1 and len(given) == len(shape) and 1 not in given[:2]


def _is_named_like_a_state(port: ir.Value) -> bool:
    return bool(_STATE_NAME.search(str(port.name)))


def _unlike_a_batch(port: ir.Value) -> tuple[bool, bool]:
    return isinstance(_shape(port)[0], int), _is_named_like_a_state(port)


def _declared_axis(port: ir.Value, leader: ir.Value) -> int:
    """The batch axis of an input whose axis 0 has another size than that of `leader`, which is a batch."""
    shape, (batch, *others) = _by_name(port), _by_name(leader)
    if shape[0] == batch:
        return 0
    if not isinstance(shape[0], int):
        return int(isinstance(batch, str) and shape[1:2] == (batch,) and _is_named_like_a_state(port))
    if batch in shape[1:]:
        # Equal numbers may be chance, unless there is an axis of features behind them.
        axis = shape.index(batch)
        return axis if not isinstance(batch, int) or axis == 1 < len(shape) - 1 else 0
    dynamic = [axis for axis, size in enumerate(shape) if not isinstance(size, int) and size not in others]
    return 1 if dynamic == [1] and len(shape) > 2 else 0


def _is_carried(port: ir.Value, graph: ir.Graph) -> bool:
    """Whether it is named like a state, or an output has its shape."""
    return _is_named_like_a_state(port) or _by_name(port) in map(_by_name, graph.outputs)


def _time_major(graph: ir.Graph, inputs: list[ir.Value]) -> list[str]:
    """Warnings, or an error where a recurrent layer leaves no doubt."""
    readers, warnings = sequences_first(graph), []
    for port in inputs:
        first, second, *_ = (name_of(size) or "" for size in (*_shape(port), 1))
        axis = f"axis 0 of '{port.name}'" + (f" ('{first}')" if first else "")
        if (node := readers.get(port)) is not None:
            finding = f"{describe(node)} takes it for a sequence, so examples would affect each other"
        elif _are_time_and_batch(first, second):
            finding = f"axis 1 is named '{second}'"
        else:
            continue
        is_certain = is_op(node, *RECURRENT)
        message = (
            f"The model {'is' if is_certain else 'seems'} time-major: train puts examples along {axis}, "
            f"but {finding}. {_WAY_OUT}"
        )
        if is_certain:
            raise AutodiffError(message)
        warnings.append(message)
    return warnings


def _are_time_and_batch(first: str, second: str) -> bool:
    """By their names. A lone letter could stand for anything, unless the other name is telling too."""
    if _BATCH_NAME.search(first):
        return False
    return "batch" in second.lower() or bool(_BATCH_NAME.search(second) and _TIME_NAME.search(first))
