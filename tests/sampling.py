"""Rows of the sample table. Each one is checked to first and second order, with static and dynamic shapes.

The table is the `SAMPLES` lists of tests/rules/samples/. In a row's body, every value whose name starts with
`y` is an output.
"""

import contextlib
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.capi import onnxruntime_pybind11_state as errors
from releases import needs_recent, running_a_source
from support import parse, run

STRETCH = np.float16(1 + 2**-10)


@dataclass(frozen=True)
class Fixed:
    """An input that gets no gradient. It is a constant in static models and fed in dynamic ones."""

    value: object
    # Keep it a constant in dynamic models too.
    always: bool = False


def spread(*shape, low=-1.5, high=1.5, seed=0):
    """Evenly spaced values in a random order, so that none is tied or near 0, where kinks lie."""
    count = int(np.prod(shape))
    even = count + count % 2
    values = (
        low + (high - low) * (np.random.default_rng([seed, *shape]).permutation(even)[:count] + 0.5) / even
    )
    return values.reshape(shape).astype(np.float32)


def positive(*shape, seed=0):
    return spread(*shape, low=0.5, high=2, seed=seed)


class Sample:
    """An input is a shape (for `spread` values), a float array, or integers or `Fixed` for no gradient."""

    def __init__(self, body, *, opset=18, step=0.004, options=None, sized=(), recent=None, **inputs):
        self.body, self.opset, self.step, self.options = body, opset, step, options or {}
        # The inputs whose shape an operator must know, so that it is declared in dynamic models too.
        self.sized = sized
        # What older releases of onnxruntime compute wrongly in this row.
        self.recent = recent
        self.values, self.wrt, self.constant = {}, [], []
        for seed, (name, given) in enumerate(inputs.items()):
            value = given.value if isinstance(given, Fixed) else given
            value = spread(*value, seed=seed) if isinstance(value, tuple) else value
            array = np.asarray(value)
            self.values[name] = (
                array.astype(np.float32) if array.dtype == float and array is not value else array
            )
            if isinstance(given, Fixed):
                self.constant += [name] * given.always
            elif array.dtype.kind == "f":
                self.wrt.append(name)

    def __str__(self):
        return re.sub(r"\s+", " ", self.body)[:100]

    @property
    def operators(self):
        graph = parse(f"g () => () {{ {self.body} }}").graph
        return {f"{node.domain}::{node.op_type}" if node.domain else node.op_type for node in graph.node}

    def model(self, dynamic):
        if self.recent:
            needs_recent(self.recent)
        with running_a_source():
            return self._model(dynamic)

    def _model(self, dynamic):
        model = parse(f"g () => () {{ {self.body} }}", self.opset)
        graph = model.graph
        for name, value in self.values.items():
            if name in self.wrt or (dynamic and name not in self.constant):
                symbolic = dynamic and value.dtype.kind == "f" and name not in self.sized
                graph.input.append(_info(name, value, symbolic))
            else:
                graph.initializer.append(onnx.numpy_helper.from_array(value, name))
        outputs = [name for node in graph.node for name in node.output if name.startswith("y")]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        results = run(model, self.values)
        del graph.output[:]
        graph.output.extend(_info(name, value, dynamic) for name, value in results.items())
        return model


def _info(name, value, dynamic):
    shape = [f"{name}{axis}" for axis in range(value.ndim)] if dynamic else value.shape
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def table():
    """Every row, by family."""
    rows = {}
    for path in sorted(Path(__file__).parent.glob("rules/samples/**/*.py"), key=lambda path: path.stem):
        spec = importlib.util.spec_from_file_location(f"samples_{path.stem}", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        rows[path.stem] = module.SAMPLES
    return rows


def in_float16(sample):
    """The row's model in float16, and its feeds.

    Each operand is the result of a product, which onnxruntime hands to some of its readers unrounded.
    """
    fed = {f"{x}_fed": np.asarray(sample.values[x].astype(np.float16) / STRETCH) for x in sample.wrt}
    fixed = {name: x for name, x in sample.values.items() if name not in sample.wrt}

    def model(operand, body, constants):
        operands = " ".join(operand.format(x=name) for name in sample.wrt)
        inputs = {name: Fixed(x) for name, x in (constants | {"stretch": STRETCH}).items()} | fed
        return Sample(f"{operands} {body}", opset=sample.opset, **inputs)._model(dynamic=False)

    halved = {name: x.astype(np.float16) if x.dtype == np.float32 else x for name, x in fixed.items()}
    # Some operators take float32 beside any type, as Resize does its scales.
    for constants in halved, fixed:
        with contextlib.suppress(
            errors.Fail, errors.InvalidGraph, errors.NotImplemented, errors.RuntimeException
        ):
            return model(
                "{x} = Mul({x}_fed, stretch)", sample.body.replace("float[", "float16["), constants
            ), fed
    # Converters leave an operator that has no float16 kernel in float32, between casts.
    return model("{x}_half = Mul({x}_fed, stretch)  {x} = Cast<to=1>({x}_half)", sample.body, fixed), fed
