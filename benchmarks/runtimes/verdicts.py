"""When a runtime's results count as onnxruntime's."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

import numpy as np
from models import Arrays

from onnx_autodiff.compiler.manifest import Manifest

# Of a tensor's largest entry. Sums in another order and Winograd's tiles move float32 by about 1e-5 of it,
# and approximations of Erf and Exp a little more. A missing or misplaced term moves it by far more.
TOLERANCE = 1e-3
# Of the largest entry of any gradient. One that is truly zero, like a key bias's, is rounding noise alone.
NOISE = 1e-5
LEARNING_RATE = 1e-3


class Outcome(Enum):
    OK = "ok"
    FAILS = "does not run"
    WRONG = "**wrong**"
    # The compiler or onnxruntime itself refuses the model.
    NO_REFERENCE = "no reference"


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str = ""


def faults_in_outputs(got: Arrays, want: Arrays) -> Iterator[str]:
    for name, expected in want.items():
        allowed = TOLERANCE * _largest(expected) + NOISE if expected.dtype.kind == "f" else 0
        yield from _faults(name, got.get(name), expected, allowed)


def faults_in_gradients(got: Arrays, want: Arrays, gradients: list[str]) -> Iterator[str]:
    allowances = _allowances({name: want[name] for name in gradients})
    yield from faults_in_outputs(got, {name: x for name, x in want.items() if name not in allowances})
    for name, allowed in allowances.items():
        yield from _faults(name, got.get(name), want[name], allowed)


def faults_in_step(got: Arrays, want: Arrays, manifest: Manifest) -> Iterator[str]:
    """Yield what is wrong with the results of one step.

    AdamW's first moment, and the root of its second, have the scale of the gradient.
    """
    following = manifest.state
    weights = [name for name in manifest.applied if f"{name}_v" in following]
    rest = dict(want)
    roots = {name: np.sqrt(want[following[f"{name}_v"]]) for name in weights}
    for name, allowed in _allowances(roots).items():
        w, m, v = (following[name + suffix] for suffix in ("", "_m", "_v"))
        yield from _faults(m, got.get(m), rest.pop(m), allowed)
        yield from _faults(v, got.get(v), rest.pop(v), allowed * (2 * roots[name] + allowed))
        # The update divides by that root, and so does its error. Noise alone takes a whole step, either way.
        fraction = np.minimum(allowed / (roots[name] + np.finfo(np.float32).tiny), 1)
        rounding = 4 * np.spacing(np.abs(want[w]))
        yield from _faults(w, got.get(w), rest.pop(w), 2 * LEARNING_RATE * fraction + rounding)
    yield from faults_in_outputs(got, rest)


def _allowances(gradients: Arrays) -> dict[str, float]:
    noise = NOISE * max(map(_largest, gradients.values()), default=0)
    return {name: TOLERANCE * _largest(x) + noise for name, x in gradients.items()}


def _largest(x: np.ndarray) -> float:
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))


def _faults(
    name: str, got: np.ndarray | None, want: np.ndarray, allowed: float | np.ndarray
) -> Iterator[str]:
    if got is None or got.shape != want.shape:
        yield f"'{name}' is missing" if got is None else f"'{name}' has shape {got.shape}, not {want.shape}"
        return
    with np.errstate(invalid="ignore"):
        error = np.abs(got.astype(float) - want.astype(float))
    is_off = ~((error <= allowed) | (got == want) | (np.isnan(got) & np.isnan(want)))
    if is_off.any():
        yield f"'{name}' is off by {error[is_off].max():.2g}, and its largest entry is {_largest(want):.2g}"
