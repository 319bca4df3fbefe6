"""Facts: a value's type, symbolic shape and small contents, and how a file declares them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_autodiff.compiler.shapes.sizes import Size, Sizes, Symbol, born, name_of, unknown

Array: TypeAlias = NDArray[Any]

# Contents are followed only for what could be a shape, a list of axes or a few coefficients.
MOST_FOLLOWED = 32
INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32)
HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_PLACEHOLDER_NAMES = ("", "?", "*", "None", "none", "-1", "unk", "unknown")


@dataclass(frozen=True, eq=False, slots=True)
class Facts:
    """Each field is None where nothing is known."""

    dtype: ir.DataType | None = None
    # Of a tensor, or of each tensor in a container.
    shape: Sizes | None = None
    # A small tensor's contents: numbers or, in an array of objects, sizes.
    data: Array | None = None
    # Outermost first, from "sequence" and "optional". Empty for a tensor.
    containers: tuple[str, ...] = ()
    # The axes on which a sequence's tensors may differ. Their sizes in `shape` mean nothing.
    ragged: frozenset[int] = frozenset()
    # Each tensor of a sequence whose length is fixed.
    items: tuple[Facts, ...] | None = None
    # A container that holds nothing, and so does not constrain the shape of what is added to it.
    empty: bool = False
    # Integers that stand for real numbers, and so carry a gradient.
    quantized: bool = False
    # The rank is not just unknown, but can differ from run to run. No declaration can then be right.
    rank_varies: bool = False
    # The node at which inference lost the type or the rank, for messages.
    lost_at: str | None = None

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def constant(self) -> Array | None:
        return None if self.data is None or self.data.dtype == object else self.data

    @property
    def number(self) -> float | None:
        """The entry of a constant that has only one."""
        constant = self.constant
        return float(constant.item()) if constant is not None and constant.size == 1 else None

    @property
    def entries(self) -> list[Size] | None:
        """The contents of an integer tensor, flattened."""
        return None if self.data is None else list(self.data.ravel().tolist())

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        if self.shape is None or self.containers:
            return None
        numbers = tuple(size for size in self.shape if isinstance(size, int))
        return numbers if len(numbers) == len(self.shape) else None

    @property
    def nbytes(self) -> int | None:
        if self.static_shape is None or self.dtype is None or self.dtype == ir.DataType.STRING:
            return None
        return math.ceil(math.prod(self.static_shape) * self.dtype.itemsize)

    def shape_fixed_before(self, moment: int) -> bool:
        """Return whether this is a tensor whose shape was already determined at the logical time `moment`."""
        return not self.containers and self.shape is not None and all(born(n) < moment for n in self.shape)

    def contradicts(self, other: Facts) -> bool:
        """Return whether no value can have both sets of facts."""
        if self.dtype and other.dtype and self.dtype != other.dtype:
            return True
        if self.shape is None or other.shape is None or self.containers or other.containers:
            return False
        numbers = [(m, n) for m, n in zip(self.shape, other.shape, strict=False) if isinstance(m, int)]
        return self.rank != other.rank or any(isinstance(n, int) and m != n for m, n in numbers)

    def __str__(self) -> str:
        sizes = "" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return " of ".join([*self.containers, f"{self.dtype.name.lower() if self.dtype else '?'}{sizes}"])

    def without_data(self) -> Facts:
        return self if self.data is None and self.items is None else replace(self, data=None, items=None)

    def with_axis(self, axis: int, size: Size) -> Facts:
        if self.shape is None:
            return Facts(self.dtype)
        axis %= len(self.shape) + 1
        return Facts(self.dtype, (*self.shape[:axis], size, *self.shape[axis:]))

    def without_axis(self, axis: int) -> Facts:
        if not self.shape:
            return Facts(self.dtype)
        axis %= len(self.shape)
        return Facts(self.dtype, self.shape[:axis] + self.shape[axis + 1 :])

    def element(self) -> Facts:
        """Return the facts of one thing taken out of a container."""
        if len(self.containers) > 1:
            return replace(self, containers=self.containers[1:])
        shape = self.shape and tuple(unknown() if i in self.ragged else n for i, n in enumerate(self.shape))
        return Facts(self.dtype, shape, rank_varies=self.rank_varies)

    def inside(self, container: str) -> Facts:
        return replace(self, data=None, containers=(container, *self.containers))


_NOTHING = Facts()


def facts_of(value: ir.Value) -> Facts:
    found: Facts = value.meta.get("facts", _NOTHING)
    return found


def input_facts(node: ir.Node) -> list[Facts | None]:
    return [None if value is None else facts_of(value) for value in node.inputs]


def record(value: ir.Value, facts: Facts) -> None:
    value.meta["facts"] = facts


def of_tensor(tensor: ir.TensorProtocol) -> Facts:
    small = tensor.size <= MOST_FOLLOWED and tensor.dtype != ir.DataType.STRING
    return Facts(tensor.dtype, tuple(tensor.shape.numpy()), tensor.numpy() if small else None)


def with_symbolic_data(facts: Facts) -> Facts:
    """Name the entries of a short integer tensor, so that the sizes computed from it can be compared."""
    shape = facts.static_shape
    if facts.data is not None or facts.dtype not in INDEX_TYPES or shape is None or len(shape) > 1:
        return facts
    if math.prod(shape) > MOST_FOLLOWED:
        return facts
    entries = [unknown(signed=True) for _ in range(math.prod(shape))]
    return replace(facts, data=as_data(entries, facts.dtype).reshape(shape))


def as_data(entries: Sequence[Size] | Array, dtype: ir.DataType) -> Array:
    """Return an array of numbers where all entries are numbers, and of sizes otherwise."""
    array = np.asarray(entries, object)
    return array if any(isinstance(entry, Symbol) for entry in array.flat) else array.astype(dtype.numpy())


def declared(value: ir.Value, size_named: Callable[[str], Size] = lambda _: unknown()) -> Facts:
    """Return what the file says about `value`."""
    containers: list[str] = []
    kind = value.type
    while isinstance(kind, ir.SequenceType | ir.OptionalType):
        containers.append("sequence" if isinstance(kind, ir.SequenceType) else "optional")
        kind = kind.elem_type
    dtype = kind.dtype if isinstance(kind, ir.TensorType) and kind.dtype != ir.DataType.UNDEFINED else None
    if value.shape is None:
        return Facts(dtype, containers=tuple(containers))

    def size(dim: int | ir.SymbolicDim) -> Size:
        if isinstance(dim, int):
            return dim if dim >= 0 else unknown()
        return unknown() if dim.value is None or dim.value in _PLACEHOLDER_NAMES else size_named(dim.value)

    shape = tuple(map(size, value.shape))
    ragged = [i for i, n in enumerate(shape) if isinstance(n, Symbol) and "sequence" in containers]
    return Facts(dtype, shape, containers=tuple(containers), ragged=frozenset(ragged))


def declare(value: ir.Value, facts: Facts, name: Callable[[Size], str | None] = name_of) -> ir.Value:
    """Write `facts` as the type and shape that `value` has in the file."""
    if facts.dtype is not None:
        kind: ir.TypeProtocol = ir.TensorType(facts.dtype)
        for container in reversed(facts.containers):
            kind = ir.SequenceType(kind) if container == "sequence" else ir.OptionalType(kind)
        value.type = kind
    if facts.shape is None or value.type is None:
        value.shape = None
    else:
        sizes = enumerate(facts.shape)
        value.shape = ir.Shape(
            [None if i in facts.ragged else n if isinstance(n, int) else name(n) for i, n in sizes]
        )
    return value


def common(alternatives: Sequence[Facts], sizes: dict[Sizes, Size] | None = None) -> Facts:
    """Return what holds whichever of `alternatives` a value is.

    Calls that share `sizes` keep the equalities between their values that hold in every alternative.
    """
    sizes = {} if sizes is None else sizes

    def either(*options: Size) -> Size:
        return options[0] if len(set(options)) == 1 else sizes.setdefault(options, unknown())

    filled = [facts for facts in alternatives if not facts.empty] or alternatives
    first = filled[0]
    dtype = next((facts.dtype for facts in filled if facts.dtype is not None), None)
    shapes = [facts.shape for facts in filled if facts.shape is not None]
    varies = len({len(shape) for shape in shapes}) > 1 or any(facts.rank_varies for facts in filled)
    if len(shapes) < len(filled) or varies:
        return Facts(dtype, containers=first.containers, empty=first.empty, rank_varies=varies)
    shape = tuple(either(*options) for options in zip(*shapes, strict=True))
    ragged = frozenset().union(*(facts.ragged for facts in filled))
    same = first.data is not None and all(
        facts.data is not None and np.array_equal(facts.data, first.data) for facts in filled
    )
    return Facts(dtype, shape, first.data if same else None, first.containers, ragged, empty=first.empty)
