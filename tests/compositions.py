"""Random well-formed graphs: rows of the sample table, wired to one another and given other shapes."""

import functools
import random

import numpy as np
import onnx
from onnx import helper
from sampling import Fixed, Sample, spread, table
from support import DOMAINS, parse, run

from onnx_autodiff.runtime.engine.child_process import run_isolated

# Broadcasting, fan-out and shape arithmetic, which suit most shapes.
GLUE = [
    Sample("y = Add(a, b)", a=(2, 3), b=(3,)),
    Sample("y = Mul(a, b)", a=(2, 1), b=(1, 3)),
    Sample("t = Tanh(a)  y = Mul(t, a)", a=(2, 3)),
    Sample("s = Shape(b)  y = Expand(a, s)", a=(1,), b=(2, 3)),
    Sample("n = Size(a)  f = Cast<to=1>(n)  y = Mul(a, f)", a=(2, 3)),
    Sample("s = Shape<end=1>(a)  t = Concat<axis=0>(s, rest)  y = Reshape(a, t)", a=(2, 3, 2), rest=[-1]),
    Sample("s = Shape<end=1>(a)  half = Div(s, two)  y = Slice(a, half, s)", a=(4, 3), two=[2]),
]
SELECTIONS = [
    Sample("y = Clip(a, low, high)", a=(2, 3), low=Fixed(-0.7), high=Fixed(0.6)),
    Sample("y = Max(a, b)", a=(2, 3), b=(1,)),
    Sample("t = Sin(a)  y = Min(t, b)", a=(2, 3), b=(1,)),
    Sample("m = ReduceMax(a, last)  y = Mul(a, m)", a=(2, 3), last=[-1]),
    Sample("y = ReduceMin<keepdims=0>(a)", a=(2, 3)),
    Sample("r = Relu(a)  s = Mul(r, r)  t = ReduceSum(s, last)  y = Sqrt(t)", a=(2, 3), last=[-1]),
]
# onnxruntime lets empty tensors through these, whether or not their shapes make sense.
LAX_WHEN_EMPTY = {"AveragePool", "ConcatFromSequence", "DFT", "LayerNormalization", "LpPool", "MaxPool"}
# onnxruntime cannot run the Scan of no steps that these would become.
RECURRENT = {"GRU", "LSTM", "RNN"}


@functools.cache
def rows():
    return [row for family in table().values() for row in family if not row.options]


class Composition:
    """A graph that grows row by row. A row that onnx or onnxruntime rejects as wired is drawn again."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.dynamic = self.random.choice([None, "unrelated", "equal"])
        self.dtype = self.random.choice([np.float32, np.float32, np.float16])
        # Flat inputs, like an empty background, are mostly one value. They sit on kinks and ties.
        self.background = self.random.choice([None, None, None, 0, 0.5])
        first = self.random.choice(rows())
        self.opset = first.opset
        self.nodes, self.feeds, self.constants, self.results = [], {}, {}, {}
        self.wrt, self.sized = [], set()
        later = [self.random.choice(self.random.choice([rows(), rows(), GLUE, SELECTIONS])) for _ in range(4)]
        for index, row in enumerate([first, *later, self.random.choice(SELECTIONS)]):
            # Nothing holds these operators' inputs to their coefficients: onnxruntime just reads on.
            # And a real inverse DFT of another number of bins is refused, since runtimes disagree on it.
            rigid = "ai.onnx.ml" in row.body or "onesided=1, inverse=1" in row.body
            any(self.add(row, f"r{index}_", daring) for daring in ([0] if rigid else [1, 0.8, 0.6, 0.3, 0]))

    def add(self, row, prefix, daring):
        before = {key: value.copy() for key, value in vars(self).items() if isinstance(value, list | dict)}
        names = {name: self.operand(row, name, prefix + name, daring) for name in row.values}
        graph = parse(f"g () => () {{ {row.body} }}").graph
        _rename(graph, lambda name: name and names.get(name, prefix + name))
        self.nodes += graph.node
        self.results |= {n: None for node in graph.node for n in node.output if n.startswith(prefix + "y")}
        accepted = self.evaluate()
        if accepted and row.operators & (LAX_WHEN_EMPTY | RECURRENT):
            known = self.feeds | self.results
            touched = [*names.values(), *(name for node in graph.node for name in node.output)]
            accepted = all(known[name].size for name in touched if name in known)
        if not accepted:
            vars(self).update(before)
        return accepted

    def operand(self, row, name, own, daring):
        value = row.values[name]
        value = value.astype(self.dtype) if value.dtype == np.float32 else value
        if name not in row.wrt:
            fed = self.dynamic and name not in row.constant and self.random.random() < 0.5
            (self.feeds if fed else self.constants)[own] = value
            self.sized.add(own)
            return own
        if name in row.sized:
            self.sized.add(own)
        elif value.dtype == self.dtype and self.random.random() < daring:
            earlier = [n for n, v in self.results.items() if v.dtype == self.dtype] + self.wrt[-1:]
            if earlier and self.random.random() < 0.7:
                return self.random.choice(earlier)
            low, high = value.min(initial=1), value.max(initial=1)
            value = spread(*self.other_shape(value.shape), low=low, high=high + 0.1, seed=len(self.feeds))
            value = value.astype(self.dtype)
        if self.background is not None:
            value = value.copy()
            value.flat[: value.size * 3 // 4] = self.background
        self.feeds[own] = value
        self.wrt.append(own)
        return own

    def other_shape(self, shape):
        axis = self.random.randrange(len(shape) or 1)
        resized = [(*shape[:axis], size, *shape[axis + 1 :]) for size in (0, 1, 1, 5)]
        return self.random.choice([*resized, shape[1:], (2, *shape)])

    def evaluate(self):
        try:
            _require_well_formed(self.model(dynamic=None))
            # onnxruntime aborts on some shapes that an operator does not expect.
            self.results = run_isolated(functools.partial(_run, self.model(self.dynamic), self.feeds), 20)
            for dynamic in None, self.dynamic:
                _require_well_formed(self.finished(dynamic))
        except Exception:  # Neither library's errors have a narrower base.
            return False
        return all((np.abs(value) < 1e3).all() for value in self.results.values())

    def model(self, dynamic):
        model = parse("g () => () {}", self.opset)
        for domain in sorted({node.domain for node in self.nodes} - {""}):
            model.opset_import.add(domain=domain, version=DOMAINS[domain])
        model.graph.node.extend(self.nodes)
        for name, value in self.feeds.items():
            model.graph.input.append(_info(name, value, None if name in self.sized else dynamic))
        model.graph.initializer.extend(onnx.numpy_helper.from_array(v, n) for n, v in self.constants.items())
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.results)
        return model

    def finished(self, dynamic):
        model = self.model(dynamic)
        model.graph.ClearField("output")
        for name, value in self.results.items():
            model.graph.output.append(_info(name, value, dynamic and "unrelated"))
        return model


def _run(model, feeds, _progress):
    return run(model, feeds)


def _require_well_formed(model):
    onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)


def _info(name, value, dynamic):
    shape = {
        None: value.shape,
        "unrelated": [f"{name}_{axis}" for axis in range(value.ndim)],
        "equal": [f"n{size}" for size in value.shape],
    }[dynamic]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def _rename(graph, renamed):
    for value in *graph.input, *graph.output, *graph.initializer:
        value.name = renamed(value.name)
    for node in graph.node:
        node.input[:], node.output[:] = list(map(renamed, node.input)), list(map(renamed, node.output))
        for attribute in node.attribute:
            _rename(attribute.g, renamed)
