"""The dynamic axes of a model's inputs, and what is assumed of those that share a name.

Nothing enforces a name, so each axis has a size of its own. Only where two of one name meet, as in a
broadcast, is something assumed of them. Each assumption is recorded here, and the model tests it as it runs.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler.shapes import sizes
from onnx_autodiff.compiler.shapes.facts import Facts, declared
from onnx_autodiff.compiler.shapes.sizes import Atom, Size, Sizes, Symbol, name_of

# On an input that is declared a scalar only because ONNX cannot declare that its rank varies.
ANY_RANK = "autodiff.any_rank"

_REDERIVE: dict[str, Callable[[Size, Size], Size]] = {
    "//": sizes.floor_divide,
    "broadcast": sizes.broadcast,
    "max": sizes.maximum,
    "min": sizes.minimum,
}


class InputAxis(Atom):
    __slots__ = ("_input", "broadcasts_to", "equals", "index", "nominal")

    def __init__(self, value: ir.Value, index: int, name: str, repeat: int) -> None:
        super().__init__("unknown", (), signed=False, name=name)
        # Weak, since sizes lie in NumPy's object arrays, through which Python collects no cycle.
        self._input, self.index = weakref.ref(value), index
        # Some files give every axis one name. Then the second of one input goes with the second of another.
        self.nominal = sizes.derived(f"axis {repeat} named {name}")
        # The assumptions: it equals an earlier axis, or it is 1 or as long as each of some others.
        self.equals: InputAxis | None = None
        self.broadcasts_to: dict[InputAxis, None] = {}

    @property
    def input(self) -> ir.Value:
        value = self._input()
        assert value is not None
        return value

    @property
    def first(self) -> InputAxis:
        """The axis that stands for all that are assumed equal to this one."""
        axis = self
        while axis.equals is not None:
            axis = axis.equals
        return axis

    def assume_equal(self, other: InputAxis) -> None:
        earlier, later = sorted([self.first, other.first], key=lambda axis: axis.serial)
        if earlier is not later:
            later.equals = earlier


def axes_of(value: ir.Value) -> list[InputAxis]:
    """Return the named axes of a graph's input.

    They stay the same objects for as long as it is declared alike.
    """
    facts = declared(value, sizes.unknown)
    names = () if facts.containers else tuple(map(name_of, facts.shape or ()))
    known: dict[tuple[str | None, ...], list[InputAxis]] = value.meta.setdefault("axes", {})
    if names not in known:
        repeats = [Counter(names[:index])[name] for index, name in enumerate(names)]
        known[names] = [InputAxis(value, i, name, repeats[i]) for i, name in enumerate(names) if name]
    return known[names]


def facts_of_input(value: ir.Value) -> Facts:
    if ANY_RANK in value.metadata_props:
        return Facts(value.dtype, rank_varies=True)
    facts, named = declared(value, sizes.unknown), {x.index: sizes.of_atom(x.first) for x in axes_of(value)}
    return replace(facts, shape=facts.shape and tuple(named.get(i, n) for i, n in enumerate(facts.shape)))


def axes_in(*given: Size) -> list[InputAxis]:
    """Return the input axes that these sizes are computed from."""
    return [atom for atom in sizes.atoms_in(*given) if isinstance(atom, InputAxis)]


def nominal(size: Size) -> Size:
    """Return what `size` would be if the axes of one name were always equal.

    Only for comparing with its like.
    """
    values: dict[Atom, Size] = {}
    for atom in sizes.atoms_in(size):
        operands = [sizes.substitute(operand, values) for operand in atom.operands]
        if isinstance(atom, InputAxis):
            values[atom] = atom.first.nominal
        elif atom.kind in _REDERIVE:
            values[atom] = functools.reduce(_REDERIVE[atom.kind], operands)
        elif operands:
            values[atom] = sizes.derived(atom.kind, *operands, signed=atom.signed)
        else:
            values[atom] = sizes.of_atom(atom)
    return sizes.substitute(size, values)


def _assume_namesakes_equal(axes: Iterable[InputAxis]) -> None:
    firsts: dict[Size, InputAxis] = {}
    for axis in list(axes):
        axis.assume_equal(firsts.setdefault(axis.first.nominal, axis))


def are_equal(a: Size, b: Size) -> bool:
    """Return whether two sizes are equal, provably or, as is then assumed, by their names."""
    if a != b and nominal(a) == nominal(b):
        _assume_namesakes_equal(axes_in(a, b))
        return True
    return a == b


def quotient(total: Size, rest: Size) -> Size:
    """Return the size that a Reshape works out for -1."""
    is_exact = sizes.exact_quotient(total, rest) is not None
    if not is_exact and sizes.exact_quotient(nominal(total), nominal(rest)) is not None:
        _assume_namesakes_equal(axes_in(total, rest))
    return sizes.floor_divide(total, rest)


def _broadcast(a: Size, b: Size) -> Size:
    result = sizes.broadcast(a, b)
    if result in (a, b) or not (isinstance(a, Symbol) and isinstance(b, Symbol)):
        return result
    match sizes.lone_atom(a), sizes.lone_atom(b):
        case InputAxis() as left, InputAxis() as right if left.name == right.name:
            # The later input may still have a size of 1, like one row of positions for a whole batch.
            earlier, later = sorted([left, right], key=lambda axis: axis.serial)
            later.broadcasts_to[earlier] = None
            return sizes.of_atom(earlier)
    by_name = sizes.broadcast(nominal(a), nominal(b))
    for size, other in (a, b), (b, a):
        if nominal(size) == by_name and not _is_cut_to(size, other):
            if not _is_cut_to(other, size):
                _assume_namesakes_equal(axes_in(a, b))
            return size
    return result


def _is_cut_to(size: Size, length: Size) -> bool:
    """Return whether `size` is capped at `length`, like a longer mask that is sliced to the tokens."""
    atom = sizes.lone_atom(size)
    return atom is not None and atom.kind == "min" and length in atom.operands


def broadcast_shapes(shapes: Iterable[Sizes | None]) -> Sizes | None:
    result: Sizes = ()
    for shape in shapes:
        if shape is None:
            return None
        if shape != result:
            pairs = itertools.zip_longest(reversed(result), reversed(shape), fillvalue=1)
            result = tuple(_broadcast(a, b) for a, b in pairs)[::-1]
    return result
