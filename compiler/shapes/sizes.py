"""Symbolic sizes: integers known only at run time, as polynomials over opaque atoms.

Two sizes that compare equal are equal on every run. Two that do not may still be, and either may be 1.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeAlias

_MOST_TERMS = 16
_USUAL_SIZE = 32
_clock = itertools.count(1)


def now() -> int:
    """Return a logical timestamp, for asking later which sizes already existed."""
    return next(_clock)


class Atom:
    """An unknown integer: a dimension of an input, or what an operation gives for other sizes."""

    __slots__ = ("__weakref__", "born", "kind", "name", "operands", "serial", "signed")

    def __init__(self, kind: str, operands: tuple[Size, ...], signed: bool, name: str | None = None) -> None:
        self.kind, self.operands, self.signed, self.name = kind, operands, signed, name
        self.serial = now()
        self.born: int = max(map(born, operands)) if operands else self.serial


Monomial: TypeAlias = tuple[Atom, ...]


class Symbol:
    """A polynomial that is not a plain number."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbol) and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        return _polynomial([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: Size) -> Size:
        pairs = itertools.product(self.terms.items(), _terms(other).items())
        return _polynomial((_monomial(left + right), a * b) for (left, a), (right, b) in pairs)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __repr__(self) -> str:
        return name_of(self) or "?"


Size: TypeAlias = int | Symbol
Sizes: TypeAlias = tuple[Size, ...]

_derived: weakref.WeakValueDictionary[tuple[object, ...], Atom] = weakref.WeakValueDictionary()


def unknown(name: str | None = None, *, signed: bool = False) -> Symbol:
    """Return a size that equals no other."""
    return of_atom(Atom("unknown", (), signed, name))


def derived(kind: str, *operands: Size, signed: bool = False) -> Symbol:
    """Return an opaque function of other sizes: the same again for the same kind and operands."""
    # The key holds no atom, or the table would keep its own entries alive.
    key: tuple[object, ...] = (
        kind,
        *(frozenset((*(x.serial for x in m), n) for m, n in _terms(size).items()) for size in operands),
    )
    atom = _derived.get(key)
    if atom is None:
        atom = _derived[key] = Atom(kind, operands, signed)
    return of_atom(atom)


def of_atom(atom: Atom) -> Symbol:
    return Symbol({(atom,): 1})


def atoms_in(*given: Size) -> list[Atom]:
    """Return all that these sizes are made of, each after its own operands."""
    found: set[Atom] = set()
    pending = list(given)
    while pending:
        new = {atom for monomial in _terms(pending.pop()) for atom in monomial} - found
        found |= new
        pending += [operand for atom in new for operand in atom.operands]
    return list(_monomial(found))


def substitute(size: Size, values: Mapping[Atom, Size]) -> Size:
    return sum(factor * product(values[atom] for atom in atoms) for atoms, factor in _terms(size).items())


def _terms(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Symbol) else {(): int(size)}


def _monomial(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.serial))


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for monomial, factor in terms:
        total[monomial] = total.get(monomial, 0) + factor
    total = {monomial: factor for monomial, factor in total.items() if factor}
    if not any(total):
        return total.get((), 0)
    if len(total) > _MOST_TERMS or any(len(monomial) > _MOST_TERMS for monomial in total):
        return unknown(signed=True)
    return Symbol(total)


def lone_atom(size: Size) -> Atom | None:
    match list(_terms(size).items()):
        case [((atom,), 1)]:
            return atom
    return None


def name_of(size: Size) -> str | None:
    """Return the name that the model gives this size, if it gives one."""
    atom = lone_atom(size)
    return atom.name if atom else None


def is_named(size: Size) -> bool:
    """Return whether `size` is a number, or a polynomial of the sizes that the model names."""
    return all(atom.name for monomial in _terms(size) for atom in monomial)


def born(size: Size) -> int:
    """Return the logical time from which `size` is determined.

    A size that is older than a loop never changes inside it.
    """
    return max((atom.born for monomial in _terms(size) for atom in monomial), default=0)


def roughly(size: Size) -> int:
    """Return a number for comparing costs, with each unknown taken to be of a usual size."""
    return max(sum(factor * _USUAL_SIZE ** len(monomial) for monomial, factor in _terms(size).items()), 0)


def dynamic_part(size: Size) -> Hashable:
    """Return a key that is the same for sizes that are provably in a fixed proportion."""
    scale = math.gcd(*_terms(size).values()) or 1
    return frozenset((monomial, factor // scale) for monomial, factor in _terms(size).items())


def non_negative(size: Size) -> bool:
    return all(
        factor >= 0 and not any(atom.signed for atom in monomial) for monomial, factor in _terms(size).items()
    )


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """Return `dividend / divisor` where that provably leaves no remainder."""
    if divisor == 0:
        return None
    if dividend == divisor:
        return 1
    if len(_terms(divisor)) > 1:
        return None
    ((atoms, scale),) = _terms(divisor).items()
    terms = []
    for monomial, factor in _terms(dividend).items():
        if factor % scale or Counter(atoms) - Counter(monomial):
            return None
        terms.append((_monomial((Counter(monomial) - Counter(atoms)).elements()), factor // scale))
    return _polynomial(terms)


def floor_divide(dividend: Size, divisor: Size) -> Size:
    if (exact := exact_quotient(dividend, divisor)) is not None:
        return exact
    if isinstance(divisor, Symbol) or divisor <= 0:
        return derived("//", dividend, divisor, signed=not (non_negative(dividend) and non_negative(divisor)))
    quotient = _polynomial((monomial, factor // divisor) for monomial, factor in _terms(dividend).items())
    rest = dividend - quotient * divisor
    return quotient + (
        derived("//", rest, divisor, signed=not non_negative(rest)) if isinstance(rest, Symbol) else 0
    )


def minimum(a: Size, b: Size) -> Size:
    if non_negative(b - a):
        return a
    if non_negative(a - b):
        return b
    return derived("min", *_in_order([a, b]), signed=not (non_negative(a) and non_negative(b)))


def maximum(a: Size, b: Size) -> Size:
    if non_negative(a - b):
        return a
    if non_negative(b - a):
        return b
    return derived("max", *_in_order([a, b]), signed=not (non_negative(a) or non_negative(b)))


def broadcast(a: Size, b: Size) -> Size:
    """Return the size of an axis along which `a` and `b` are broadcast together."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    members = dict.fromkeys([*_members(a), *_members(b)])
    kept = [size for size in members if not any(_is_capped(size, other) for other in members)]
    if len(kept) > _MOST_TERMS:
        return unknown()
    return kept[0] if len(kept) == 1 else derived("broadcast", *_in_order(kept))


def _members(size: Size) -> Sizes:
    atom = lone_atom(size)
    return atom.operands if atom and atom.kind == "broadcast" else (size,)


def _is_capped(size: Size, full: Size) -> bool:
    """Return whether `size` is `min(full, n)`, as a slice of a position table is. It broadcasts to `full`."""
    atom = lone_atom(size)
    if atom is None or atom.kind != "min" or full not in atom.operands:
        return False
    return any(isinstance(cap, int) and cap > 0 for cap in atom.operands)


def _in_order(sizes: Iterable[Size]) -> list[Size]:
    def rank(size: Size) -> list[tuple[list[int], int]]:
        return sorted(([atom.serial for atom in atoms], factor) for atoms, factor in _terms(size).items())

    return sorted(sizes, key=rank)
