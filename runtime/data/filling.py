"""Fills in the inputs that follow from the rest: masks, positions, an empty cache, and `--set`."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError, UsageError
from onnx_autodiff.compiler.messages import did_you_mean, near_names, quoted
from onnx_autodiff.compiler.options import Feeding
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.runtime.data.readers import Arrays

Ports = Mapping[str, ir.Value]

MASK = re.compile(r"((attention|attn|input)_)?mask(:0)?", re.IGNORECASE)
TOKEN_TYPES = re.compile(r"(token_type|segment|input_type)_ids(:0)?", re.IGNORECASE)
_TOKENS = re.compile(r"(input(_word)?_ids|tokens|token_ids|ids)(:0)?", re.IGNORECASE)
POSITIONS = re.compile(r"position_ids|cache_position", re.IGNORECASE)
_CACHE = re.compile(r"past([_.\d]|$)", re.IGNORECASE)
_CACHE_LENGTH = re.compile(r"past|seq|len", re.IGNORECASE)
_EMPTY = "an empty cache"
_ZEROS = re.compile(r"use_cache_branch|(num_)?logits_to_keep", re.IGNORECASE)


@dataclass(frozen=True)
class _Batch:
    examples: int
    # The size of each named axis of the inputs that are given.
    sizes: Mapping[str, int]
    # Where the tokens are real.
    mask: Array | None

    def shape_of(self, port: ir.Value) -> list[int]:
        """Return the port's shape in this batch. An unknown axis is the batch if it is first, and else 1."""
        return [
            dim if isinstance(dim, int) else self.sizes.get(dim.value or "", 1 if axis else self.examples)
            for axis, dim in enumerate(port.shape or ())
        ]


@dataclass(frozen=True)
class _Rule:
    # For the summary.
    meaning: str
    values: Callable[[_Batch], Array]


class Filler:
    """Completes batches that hold the `given` inputs. `constants` are the flags `--set INPUT=VALUE`.

    `head_size` is the width of a key, for a cache that does not declare it.
    """

    def __init__(
        self,
        ports: Ports,
        given: Collection[str],
        constants: Sequence[str] = (),
        head_size: int | None = None,
    ) -> None:
        self._ports, self._constants = ports, sorted(constants)
        self._roles = {name: role_of(name, required(ports)) for name in ports}
        self._tokens = tokens if (tokens := token_input(ports)) in given else None
        self._rules = {}
        for name, value in map(_parsed, constants):
            if name not in ports:
                hint = did_you_mean(near_names(name, ports), f"The model's inputs: {quoted(ports)}.")
                raise AutodiffError(f"--set names '{name}', which is no input. {hint}")
            if name in given:
                raise AutodiffError(f"--set names '{name}', which the data feeds. Leave out one of them.")
            self._rules[name] = _constant(ports[name], value)
        for name, port in required(ports).items():
            if name not in (*given, *self._rules) and (
                rule := self._rule_for(self._roles[name], port, head_size)
            ):
                self._rules[name] = rule

    @property
    def meanings(self) -> dict[str, str]:
        """What each filled input is fed."""
        return {name: rule.meaning for name, rule in self._rules.items()}

    @property
    def feeding(self) -> Feeding:
        """What the compiler may rely on."""
        empty = tuple(name for name, meaning in self.meanings.items() if meaning == _EMPTY)
        zeros = (name for name, meaning in self.meanings.items() if meaning == "zero")
        return Feeding(empty, tuple(name for name in zeros if self._ports[name].dtype == ir.DataType.BOOL))

    @property
    def fingerprint(self) -> dict[str, int]:
        return {"--set": zlib.crc32(json.dumps(self._constants).encode())} if self._constants else {}

    def completed(self, batch: Arrays, examples: int) -> Arrays:
        if not self._rules:
            return batch
        sizes = {
            dim.value: size
            for name, array in batch.items()
            if name in self._ports
            for dim, size in zip(self._ports[name].shape or (), array.shape, strict=False)
            if isinstance(dim, ir.SymbolicDim) and dim.value
        }
        mask = None
        if self._tokens is not None:
            ids = batch[self._tokens]
            named = (x for name, x in batch.items() if MASK.fullmatch(self._roles.get(name, name)))
            masks = (x != 0 for x in named if x.shape == ids.shape)
            mask, examples = next(masks, np.ones(ids.shape, bool)), len(ids)
        known = _Batch(examples, sizes, mask)
        filled = {name: rule.values(known) for name, rule in self._rules.items()}
        return batch | {name: as_fed(self._ports[name], values) for name, values in filled.items()}

    def _rule_for(self, name: str, port: ir.Value, head_size: int | None) -> _Rule | None:
        if port.shape is None or not isinstance(port.type, ir.TensorType):
            return None
        if _ZEROS.fullmatch(name):
            return _Rule(
                "zero", lambda batch: np.zeros([n if isinstance(n, int) else 1 for n in port.shape or ()])
            )
        if name == "pixel_mask":
            return _Rule("ones", lambda batch: np.ones(batch.shape_of(port)))
        if self._tokens is None:
            return None
        if MASK.fullmatch(name) and port.shape.rank() == 2:
            return _Rule("ones", _mask_of)
        if TOKEN_TYPES.fullmatch(name):
            return _Rule("zero", lambda batch: np.zeros_like(_mask_of(batch)))
        if POSITIONS.fullmatch(name):
            return _Rule("the positions", lambda batch: _positions(port, _mask_of(batch)))
        return _empty_cache(port, head_size) if _CACHE.match(name) else None


def role_of(name: str, names: Collection[str]) -> str:
    """Return an input's name without a prefix that all `names` have, such as `lm/` or `decoder_`."""
    for end in reversed([found.end() for found in re.finditer(r"[./:_-]", name)]):
        prefix = name[:end]
        if len(names) > 1 and prefix not in ("input_", "token_") and all(x.startswith(prefix) for x in names):
            return name[end:]
    return name


def detached(port: ir.Value) -> ir.Value:
    """Return a copy that does not keep the model in memory. An optional input gets an empty default."""
    default = ir.tensor(np.zeros(0)) if port.is_initializer() else None
    return ir.Value(name=port.name, type=port.type, shape=port.shape, const_value=default)


def required(ports: Ports) -> dict[str, ir.Value]:
    return {name: port for name, port in ports.items() if port.const_value is None}


def token_input(ports: Ports) -> str | None:
    """Return the input that takes token ids: by its name, or else as the only matrix of integers."""
    integers = [
        name
        for name, port in required(ports).items()
        if port.dtype in (ir.DataType.INT32, ir.DataType.INT64)
        and (port.shape is None or port.shape.rank() == 2)
        and not any(role.fullmatch(role_of(name, required(ports))) for role in (MASK, TOKEN_TYPES, POSITIONS))
    ]
    named = [name for name in integers if _TOKENS.fullmatch(role_of(name, required(ports)))] or integers
    return named[0] if len(named) == 1 else None


def has_cache(ports: Ports) -> bool:
    return any(_CACHE.match(role_of(name, required(ports))) for name in ports)


def as_fed(port: ir.Value, values: Array) -> Array:
    return np.asarray(values, None if port.dtype is None else port.dtype.numpy(), order="C")


def _mask_of(batch: _Batch) -> Array:
    assert batch.mask is not None
    return batch.mask


def _positions(port: ir.Value, mask: Array) -> Array:
    """Each example counts from its first real token. Multimodal rotary positions repeat that on axis 0."""
    positions, dims = np.maximum(mask.cumsum(1) - 1, 0), list(port.shape or ())
    if len(dims) == 1:
        return np.arange(mask.shape[1])
    return np.broadcast_to(positions, [*(n if isinstance(n, int) else 1 for n in dims[:-2]), *mask.shape])


def _empty_cache(port: ir.Value, head_size: int | None) -> _Rule | None:
    """Keys and values have no positions yet. A state of fixed size is zero."""
    dims = list(port.shape or ())
    dynamic = [axis for axis, dim in enumerate(dims) if not isinstance(dim, int)]
    batch_axes = [x for x in dynamic[:1] if x < 2 and not _CACHE_LENGTH.search(str(dims[x]))]
    others = [axis for axis in dynamic if axis not in batch_axes]
    lengths = [axis for axis in others if _CACHE_LENGTH.search(str(dims[axis]))] or others[:1]
    widths = [axis for axis in others if axis not in lengths]
    if widths and (widths != [len(dims) - 1] or head_size is None):
        return None

    def zeros(batch: _Batch) -> Array:
        sizes = dict.fromkeys(batch_axes, batch.examples) | dict.fromkeys(lengths, 0)
        return np.zeros(
            [n if isinstance(n, int) else sizes.get(i, head_size or 0) for i, n in enumerate(dims)]
        )

    return _Rule(_EMPTY if lengths else "a state of zeros", zeros)


def _parsed(text: str) -> tuple[str, Array]:
    name, _, written = text.rpartition("=")
    try:
        value = np.array(json.loads(written.lower()))
    except ValueError:
        value = np.array(None)
    if not name or value.dtype.kind not in "biuf" or not np.isfinite(value).all():
        raise UsageError(f"--set takes INPUT=VALUE, with a number, true, false or a [list], not '{text}'.")
    return name, value


def _constant(port: ir.Value, value: Array) -> _Rule:
    with np.errstate(all="ignore"):
        fed = as_fed(port, value)
    if not (np.isfinite(fed).all() if fed.dtype.kind == "f" else np.array_equal(fed, value)):
        raise AutodiffError(
            f"--set gives '{port.name}' {value.tolist()}, which does not fit its {fed.dtype}."
        )

    def values(batch: _Batch) -> Array:
        shape = batch.shape_of(port) if port.shape is not None else list(value.shape)
        for axis, size in zip(range(len(shape))[::-1], value.shape[::-1], strict=False):
            if (
                isinstance(dim := (port.shape or shape)[axis], ir.SymbolicDim)
                and dim.value not in batch.sizes
            ):
                shape[axis] = size
        try:
            return np.broadcast_to(value, shape)
        except ValueError:
            raise AutodiffError(
                f"--set gives '{port.name}' the shape {list(value.shape)}, and it takes {port.shape}."
            ) from None

    return _Rule(json.dumps(value.tolist()), values)
