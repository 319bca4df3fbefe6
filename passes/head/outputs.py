"""Reads from the file what a model's outputs hold, scores of classes or hidden units, and their layout."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import is_op
from onnx_autodiff.compiler.graph.op_sets import REARRANGING, source_through
from onnx_autodiff.compiler.graph.ports import Functions, bodies
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.weights.layers import stored_source, stored_tensor
from onnx_autodiff.passes.weights.roles import NORM, roles_of
from onnx_autodiff.training.lora import SUFFIXES

# The names that transformers and sentence-transformers export, best first.
TOKEN_STATES = ("last_hidden_state", "token_embeddings")
EMBEDDINGS = ("sentence_embedding", *TOKEN_STATES)

_HIDDEN_NAME = re.compile(
    r"(\w+_)?(hidden(_states?)?|poole[rd]_output|embed(s|dings?)|feature(s|_maps?))([._]\d+)?", re.IGNORECASE
)
_SCORES_NAME = re.compile(r"logit|score|prob|label|class|predict", re.IGNORECASE)
_SIDE_OUTPUT = re.compile(r"present|past|cache|attentions?\b", re.IGNORECASE)

_RECTIFIERS = ("Relu", "LeakyRelu", "Clip", "Gelu", "HardSwish")
_POOLS = ("GlobalAveragePool", "GlobalMaxPool", "AveragePool", "MaxPool")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
# These work on each unit by itself, so that the units of the result are those of the operand.
_UNIT_WISE = (
    *(*REARRANGING, *_RECTIFIERS, *_POOLS, *_ARITHMETIC, "ReduceMean", "ReduceMax", "ReduceSum"),
    *("Tanh", "Dropout", "BatchNormalization", "LpNormalization", "Gather", "Slice", "Resize"),
    *("QuantizeLinear", "DequantizeLinear"),
)
_SCORING = ("Softmax", "LogSoftmax", "Sigmoid", "ArgMax", "TopK")
_LINEAR = re.compile("MatMul|Gemm|Conv|Einsum")
_NORM_OR_RECURRENT = re.compile("LayerNorm|RMSNorm|^(RNN|GRU|LSTM)$")


def holds_hidden_units(value: ir.Value, functions: Functions) -> bool:
    """Return whether the name of `value` or the layers before it show that it is no head's result."""
    if _HIDDEN_NAME.fullmatch(value.name or ""):
        return True
    if _SCORES_NAME.search(value.name or "") or not (path := _path_to_layer(value, functions)):
        return False
    return (
        _is_pooler(path)
        or _is_feature_map(path)
        or bool(_NORM_OR_RECURRENT.search(path[-1].op_type))
        or any(_is_norm_affine(node, functions) for node in path)
    )


def holds_scores(value: ir.Value, functions: Functions) -> bool:
    """Return whether they show that it is one. A value may show neither."""
    if holds_hidden_units(value, functions) or _SIDE_OUTPUT.search(value.name or ""):
        return False
    if _SCORES_NAME.search(value.name or ""):
        return True
    path = _path_to_layer(value, functions)
    # A residual sum, a gate, a rectifier or a division by the length follows hidden layers.
    if not path or any(len(_computed(x)) > 1 or is_op(x, "Relu", "LpNormalization") for x in path[:-1]):
        return False
    layer = path[-1]
    return is_op(layer, *_SCORING) or layer.domain == "ai.onnx.ml" or bool(_LINEAR.search(layer.op_type))


def main_output(
    outputs: Sequence[ir.Value], preferred: Sequence[str], functions: Functions
) -> ir.Value | None:
    """Return the first of `preferred`, or else the only float output besides caches and a pooler's."""
    named = {x.name: x for x in outputs if _is_float_tensor(x)}
    if name := next((name for name in preferred if name in named), None):
        return named[name]
    found = [x for name, x in named.items() if not _SIDE_OUTPUT.search(name or "")]
    found = [x for x in found if not _is_pooler(_path_to_layer(x, functions))] or found
    return found[0] if len(found) == 1 else None


@dataclass(frozen=True)
class OutputLayout:
    """The sizes of a tensor whose first axis is the batch. A dynamic one is None."""

    sizes: tuple[int | None, ...]
    # The axis of the units or classes.
    axis: int

    @property
    def width(self) -> int | None:
        return self.sizes[self.axis]

    @property
    def positions(self) -> list[int]:
        """The axes of tokens or pixels."""
        return [axis for axis in range(1, len(self.sizes)) if axis != self.axis]

    @property
    def is_pooled(self) -> bool:
        return all(self.sizes[axis] == 1 for axis in self.positions)

    @property
    def per_token(self) -> bool:
        return len(self.positions) == 1 and not self.is_pooled


def layout_of(value: ir.Value, functions: Functions) -> OutputLayout | None:
    """Return the layout of a value whose facts are inferred, or None unless it has two axes or more."""
    inferred, stated = facts_of(value).shape or (), tuple(value.shape or ())
    shapes = [shape for shape in (inferred, stated) if len(shape) == len(inferred or stated)]
    sizes = tuple(next((n for n in both if isinstance(n, int)), None) for both in zip(*shapes, strict=True))
    if len(sizes) < 2:
        return None
    channels_first = _has_channels_first(sizes, _path_to_layer(value, functions))
    return OutputLayout(sizes, 1 if channels_first else len(sizes) - 1)


def _has_channels_first(sizes: tuple[int | None, ...], path: list[ir.Node]) -> bool:
    """By the last operator that fixes a layout, or else by the sizes: positions are dynamic or square."""
    for node in path:
        if is_op(node, "Transpose", "Reshape"):
            break
        if is_op(node, *_POOLS, "Conv", "BatchNormalization"):
            return True
    if (sizes[1] is None) != (sizes[-1] is None):
        return sizes[-1] is None
    return len(sizes) > 3 and not sizes[1] == sizes[2] != sizes[-1]


def _path_to_layer(value: ir.Value, functions: Functions) -> list[ir.Node]:
    """The nodes from `value` back to the one that made its units, which comes last."""
    path = []
    while (node := value.producer()) is not None:
        if is_op(node, "If") or node.op_identifier() in functions:
            value = bodies(node, functions)[0].graph.outputs[value.index() or 0]
            continue
        path.append(node)
        if not is_op(node, *_UNIT_WISE) or not (operands := _computed(node)):
            break
        value = operands[0]
    return path


def _computed(node: ir.Node) -> list[ir.Value]:
    """The operands that carry units: no weight, no setting, and no adapter's side branch."""
    operands = node.inputs[: 2 if is_op(node, *_ARITHMETIC) else 1]
    return [x for x in operands if x and stored_tensor(stored_source(x)) is None and not _is_side_branch(x)]


def _is_side_branch(value: ir.Value) -> bool:
    node = value.producer()
    return node is not None and any(x and str(x.name).endswith(SUFFIXES) for x in node.inputs)


def _is_pooler(path: list[ir.Node]) -> bool:
    """BERT's: the Tanh of a square layer on one token."""
    if not (any(is_op(node, "Tanh") for node in path) and is_op(path[-1], "Gemm", "MatMul")):
        return False
    token, weight = path[-1].inputs[0], stored_tensor(stored_source(path[-1].inputs[1]))
    picker = None if token is None else source_through(token, *REARRANGING).producer()
    is_square = weight is not None and len(set(weight.shape)) == 1
    return (
        is_square
        and picker is not None
        and is_op(picker, "Gather")
        and picker.attributes.get_int("axis") == 1
    )


def _is_feature_map(path: list[ir.Node]) -> bool:
    """Rectified units of a residual block, or of a convolution with a window."""
    rectifier = next((index for index, node in enumerate(path) if is_op(node, *_RECTIFIERS)), None)
    if rectifier is None or not is_op(path[-1], "Conv"):
        return False
    kernel = stored_tensor(stored_source(path[-1].inputs[1]))
    has_window = kernel is not None and any(size != 1 for size in kernel.shape[2:])
    return has_window or any(len(_computed(node)) > 1 for node in path[rectifier:])


def _is_norm_affine(node: ir.Node, functions: Functions) -> bool:
    """Whether it applies the scale of a normalisation that is written out."""
    return is_op(node, "Mul") and any(
        x and (tensor := stored_tensor(x)) is not None and tensor.size > 1 and NORM in roles_of(x, functions)
        for x in node.inputs
    )


def _is_float_tensor(value: ir.Value) -> bool:
    facts = facts_of(value)
    return facts.dtype is not None and facts.dtype.is_floating_point() and not facts.containers
