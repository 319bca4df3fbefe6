"""Declarative graph patterns, written as formulas and matched backwards from a tensor, with backtracking.

    @formula
    def unit_length(x: Tensor, epsilon: Scalar, axes: Axes) -> Pattern:
        return x / sqrt(ops.ReduceSum(x**2, ..., axes=axes, keepdims=1) + epsilon)

Python's operators match each common spelling, with commutative operands in either order. `ops.Name` matches
that operator alone, and `a | b` either pattern. A part that is used twice may be one node or two.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any, TypeAlias, get_type_hints

import onnx
import onnx_ir as ir

from onnx_autodiff.compiler.build.match import Match, Reader
from onnx_autodiff.compiler.graph.op_sets import OPSET
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.operators import reduced_axes

Test: TypeAlias = Callable[[ir.Value, Match], bool]
_COMMUTATIVE = ("Add", "And", "Equal", "Max", "Min", "Mul", "Or")


class Pattern:
    # The operators that a match can end in, or None for any tensor.
    ends: frozenset[str] | None = None

    def match(self, value: ir.Value, reader: Reader | None = None) -> Match | None:
        """Return the first way in which `value` is this pattern. By default it lies within one graph."""
        return next(self.extend(Match({}, ()), value, reader or Reader(value.graph)), None)

    def extend(self, found: Match, value: ir.Value, reader: Reader) -> Iterator[Match]:
        """Yield each way in which `value` is this pattern, and agrees with what is already captured."""
        raise NotImplementedError

    def where(self, test: Test) -> Pattern:
        """Return this pattern for the cases where `test(value, match)` holds."""
        return _Tested(self, test)

    def __or__(self, other: Pattern) -> Pattern:
        return _Either(self, other)

    def __neg__(self) -> Pattern:
        return ops.Neg(self)

    def __add__(self, other: Operand) -> Pattern:
        return ops.Add(self, other)

    def __sub__(self, other: Operand) -> Pattern:
        return ops.Sub(self, other)

    def __mul__(self, other: Operand) -> Pattern:
        product = ops.Mul(self, other)
        return product if isinstance(other, Pattern) else product | ops.Div(self, 1 / other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Pattern:
        return ops.Div(self, other) | self * other**-1 if isinstance(other, Pattern) else self * (1 / other)

    def __rtruediv__(self, number: float) -> Pattern:
        return self**-1 if number == 1 else _Number(number) / self

    def __pow__(self, exponent: float) -> Pattern:
        power = ops.Pow(self, exponent)
        if exponent == -1:
            return ops.Reciprocal(self) | ops.Div(1, self) | power
        if exponent in (2, 3):
            return power | self * (self if exponent == 2 else self**2)
        return power

    def __matmul__(self, other: Pattern) -> Pattern:
        return ops.MatMul(self, other)


Operand: TypeAlias = Pattern | float


class Capture:
    """A parameter of a formula. Wherever it occurs, it stands for the same thing."""

    def __init__(self, name: str) -> None:
        self.name = name


class Tensor(Capture, Pattern):
    """Any tensor."""

    def extend(self, found: Match, value: ir.Value, reader: Reader) -> Iterator[Match]:
        earlier = found.get(self.name)
        if earlier is None:
            yield Match({**found.captured, self.name: value}, found.passed)
        elif (common := reader.common(earlier, value)) is not None:
            yield Match({**found.captured, self.name: common[0]}, (*found.passed, *common[1]))


class Scalar(Capture, Pattern):
    """A constant with one entry, captured as a float."""

    def extend(self, found: Match, value: ir.Value, reader: Reader) -> Iterator[Match]:
        if agreed := found.agreeing(self.name, reader.number(value)):
            yield agreed


class Part(Capture):
    """A tensor inside the formula: `part(pattern)` matches as `pattern` does, and captures its result."""

    def __call__(self, pattern: Pattern) -> Pattern:
        return _Both(pattern, Tensor(self.name))


class Setting(Capture):
    """What a node is set to do, passed to `ops` as a keyword."""

    def read(self, node: ir.Node, name: str) -> Any:
        """Return the setting, or None if it is not of this kind."""
        raise NotImplementedError


class Axis(Setting):
    """An attribute that names an axis, counted from the front if the rank is known."""

    def read(self, node: ir.Node, name: str) -> Any:
        axis, rank = _attribute(node, name), node.inputs[0] and facts_of(node.inputs[0]).rank
        return axis % rank if rank else axis


class Axes(Setting):
    """The axes of a reduction, as a list counted from the end."""

    def read(self, node: ir.Node, name: str) -> Any:
        return reduced_axes(node) or None


class TrailingAxes(Axes):
    """A reduction over all axes from one on, captured as that negative axis."""

    def read(self, node: ir.Node, name: str) -> Any:
        axes = reduced_axes(node)
        return axes[0] if axes and axes[0] == -len(axes) else None


class _Number(Pattern):
    def __init__(self, number: float) -> None:
        self._number = number

    def extend(self, found: Match, value: ir.Value, reader: Reader) -> Iterator[Match]:
        if (number := reader.number(value)) is not None and math.isclose(number, self._number, rel_tol=1e-6):
            yield found


class _Operator(Pattern):
    def __init__(self, op_type: str, *operands: Operand | EllipsisType, **settings: Setting | int) -> None:
        self.ends, self._op_type, self._settings = frozenset([op_type]), op_type, settings
        self._takes_more = ... in operands
        self._operands = [x if isinstance(x, Pattern) else _Number(x) for x in operands if x is not ...]
        self._commutes = op_type in _COMMUTATIVE and len(set(self._operands)) == len(self._operands) == 2

    def extend(self, found: Match, value: ir.Value, reader: Reader) -> Iterator[Match]:
        path = reader.path(value)
        node = reader.producer(path[-1])
        if node is None or node.op_type != self._op_type:
            return
        count = len(self._operands)
        inputs = [x for x in node.inputs[:count] if x is not None]
        if len(inputs) < count or (any(node.inputs[count:]) and not self._takes_more):
            return
        if (entered := _set_as(self._settings, node, Match(found.captured, (*found.passed, *path)))) is None:
            return
        yield from _each(self._operands, inputs, entered, reader)
        if self._commutes and inputs[0] is not inputs[1]:
            yield from _each(self._operands, inputs[::-1], entered, reader)


def _each(
    patterns: Sequence[Pattern], values: Sequence[ir.Value], found: Match, reader: Reader
) -> Iterator[Match]:
    if not patterns:
        yield found
        return
    for first in patterns[0].extend(found, values[0], reader):
        yield from _each(patterns[1:], values[1:], first, reader)


def _set_as(settings: Mapping[str, Setting | int], node: ir.Node, found: Match) -> Match | None:
    for name, wanted in settings.items():
        if not isinstance(wanted, Setting):
            agreed = found if _attribute(node, name) == wanted else None
        else:
            agreed = found.agreeing(wanted.name, wanted.read(node, name))
        if agreed is None:
            return None
        found = agreed
    return found


def _attribute(node: ir.Node, name: str) -> Any:
    if name in node.attributes:
        return node.attributes[name].value
    schema = onnx.defs.get_schema(node.op_type, OPSET)
    return onnx.helper.get_attribute_value(schema.attributes[name].default_value)


class _Either(Pattern):
    def __init__(self, first: Pattern, second: Pattern) -> None:
        self.ends = first.ends and second.ends and first.ends | second.ends
        self._options: list[Pattern] = []
        for option in first, second:
            self._options += option._options if isinstance(option, _Either) else [option]

    def extend(self, found: Match, value: ir.Value, reader: Reader) -> Iterator[Match]:
        node = reader.producer(reader.path(value)[-1])
        for option in self._options:
            if option.ends is None or (node is not None and node.op_type in option.ends):
                yield from option.extend(found, value, reader)


class _Both(Pattern):
    def __init__(self, first: Pattern, second: Pattern) -> None:
        self.ends, self._patterns = first.ends, (first, second)

    def extend(self, found: Match, value: ir.Value, reader: Reader) -> Iterator[Match]:
        return _each(self._patterns, (value, value), found, reader)


class _Tested(Pattern):
    def __init__(self, pattern: Pattern, test: Test) -> None:
        self.ends, self._pattern, self._test = pattern.ends, pattern, test

    def extend(self, found: Match, value: ir.Value, reader: Reader) -> Iterator[Match]:
        return (more for more in self._pattern.extend(found, value, reader) if self._test(value, more))


class _Through(Pattern):
    def __init__(self, pattern: Pattern, op_types: Sequence[str]) -> None:
        self.ends = pattern.ends and pattern.ends.union(op_types)
        self._pattern, self._op_types = pattern, op_types

    def extend(self, found: Match, value: ir.Value, reader: Reader) -> Iterator[Match]:
        while True:
            yield from self._pattern.extend(found, value, reader)
            path = reader.path(value)
            node = reader.producer(path[-1])
            if node is None or node.op_type not in self._op_types or node.inputs[0] is None:
                return
            found, value = Match(found.captured, (*found.passed, *path)), node.inputs[0]


class _Root(_Either):
    def __init__(self, square: Pattern) -> None:
        super().__init__(ops.Sqrt(square), square**0.5)
        self._square = square

    def __pow__(self, exponent: float) -> Pattern:
        power = super().__pow__(exponent)
        return power | self._square**-0.5 | ops.Sqrt(1 / self._square) if exponent == -1 else power


class _Operators:
    """`ops.Name(*operands, **settings)`. A last operand of `...` admits any further inputs."""

    def __getattr__(self, op_type: str) -> Callable[..., Pattern]:
        return functools.partial(_Operator, op_type)


ops = _Operators()


def sqrt(x: Pattern) -> Pattern:
    """Return the pattern of a square root. A quotient by it also matches a product with `x ** -0.5`."""
    return _Root(x)


def product(a: Pattern, b: Pattern, c: Operand) -> Pattern:
    """Return the pattern of three factors, multiplied in any order."""
    return a * b * c | a * c * b | b * c * a


def through(pattern: Pattern, *op_types: str) -> Pattern:
    """Return `pattern` followed by any number of these operators, each of which takes it as first operand."""
    return _Through(pattern, op_types)


def parameters(function: Callable[..., Pattern]) -> list[Capture]:
    """Return a capture for each parameter of a formula, of the kind that its annotation names."""
    return [kind(name) for name, kind in get_type_hints(function).items() if name != "return"]


def formula(function: Callable[..., Pattern]) -> Pattern:
    """Return the pattern that `function` writes. A match captures its parameters by name."""
    return function(*parameters(function))
