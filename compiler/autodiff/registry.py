"""The registry of gradient rules (VJPs, or vector-Jacobian products), decompositions and composites.

An operator has a gradient rule, or a decomposition into operators that do, or is declared to have no
derivative. A name is "Op" in the standard domain and "domain::Op" elsewhere.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import Expr
from onnx_autodiff.compiler.errors import Unsupported


class Selected(NamedTuple):
    """A contribution that counts only where `mask` holds, whatever it is elsewhere."""

    gradient: Expr
    mask: Expr


Grads: TypeAlias = Iterator[tuple[Expr, Expr | Selected]]
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    """An operator's VJP, with the traits that the reverse walk needs to know."""

    # Called as `function(site, g, *inputs, **attributes)`; yields pairs of an input and a contribution.
    function: Callable[..., Grads]
    # The rule yields at the output's shape, and the walk undoes broadcasting.
    elementwise: bool = False
    # `g` is a list, with None for each output that no gradient reaches.
    multi_output: bool = False
    # Whether the derivative is infinite at a point that the operands may reach.
    singular: Callable[[ir.Node], bool] = lambda _: False
    # Whether the result can overflow, or be NaN, for finite operands.
    non_finite: Callable[[ir.Node], bool] = lambda _: False
    # It sums over many entries, so that an infinite gradient is past saving by any later guard.
    reduces: bool = False
    # It takes some entries and drops the rest, whose gradient is 0 however steeply they were computed.
    selects: bool = False
    # Inputs of which only the type or shape is read.
    ignores: Collection[int] = ()
    # Outputs that count as constants, although they are computed from the inputs.
    constant_outputs: Collection[int] = ()
    # The formula that is differentiated in the operator's place. It also gives the outputs' shapes.
    surrogate: Callable[..., Any] | None = None
    # Whether that formula leaves out a rounding of this node.
    rounds: Callable[[ir.Node], bool] = lambda _: False
    # Why there is no derivative, if there is none.
    reason: str | None = None


@dataclass(frozen=True)
class Composite:
    """Nodes that are differentiated as one operator, by a gradient that skips from the last to `inputs`."""

    rule: Rule
    inputs: Sequence[ir.Value | None]
    nodes: Sequence[ir.Node]
    keywords: Mapping[str, Any] = field(default_factory=dict)


Matcher: TypeAlias = Callable[[ir.Node], Composite | None]

RULES: dict[str, Rule] = {}
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}
MATCHERS: dict[str, list[Matcher]] = {}


def vjp(*names: str, **traits: Any) -> Callable[[Function], Function]:
    """Register a gradient rule: a vector-Jacobian product (VJP). `traits` are the fields of `Rule`."""

    def register(function: Function) -> Function:
        for name in names:
            assert name not in RULES, f"two rules for {name}"
            RULES[name] = Rule(function, **traits)
        return function

    return register


def no_derivative(*names: str, reason: str) -> None:
    """Declare operators whose gradient is zero, with a warning that gives `reason`."""

    def nothing(site: Any, gs: Any, *inputs: Expr | None, **_: Any) -> Grads:
        if any(site.needs(x) for x in inputs):
            site.context.warn(f"{site.node.op_type} passes no gradient back: {reason}", site.node)
        yield from ()

    vjp(*names, multi_output=True, reason=reason)(nothing)


def decomposition(*names: str) -> Callable[[Function], Function]:
    """Register `function(op, node, *inputs, **attributes)`, which builds a node's outputs from simpler ones.

    It returns an Expr or a list of them, or None where the operator's gradient rule should serve instead.
    """

    def register(function: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(names, function))
        return function

    return register


def composite(*names: str) -> Callable[[Matcher], Matcher]:
    """Register a matcher for a composite whose last node is one of these operators."""

    def register(matcher: Matcher) -> Matcher:
        for name in names:
            MATCHERS.setdefault(name, []).append(matcher)
        return matcher

    return register


# Weak, since a composite's rule is a closure, which would keep its whole graph alive.
_SIGNATURES = weakref.WeakKeyDictionary[Callable[..., Any], inspect.Signature]()


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    if function not in _SIGNATURES:
        _SIGNATURES[function] = inspect.signature(function)
    return _SIGNATURES[function]


def call(function: Callable[..., Any], arguments: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
    """Call a rule or a decomposition. What it does not declare is refused, and never ignored."""
    given = list(arguments)
    while len(given) > 2 and given[-1] is None:
        given.pop()
    try:
        _signature(function).bind(*given, **attributes)
    except TypeError as error:
        raise Unsupported(f"its rule does not cover these inputs and attributes ({error})") from error
    return function(*given, **attributes)
