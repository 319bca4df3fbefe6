"""Rows for the rules that the sample table leaves to other tests: patterns, control flow and image layers."""

import numpy as np
from sampling import Fixed, Sample, positive, spread
from support import LOCAL

CONSTANTS = {"last": [-1], "zero": 0.0, "one": 1.0, "two": 2.0, "half": 0.5, "small": 0.01, "root": 2**0.5}
CONSTANTS |= {"first": [0], "cubic": 0.044715, "slope": (2 / np.pi) ** 0.5}
ROOT = "p = Pow({0}, two)  v = ReduceMean(p, last)  e = Add(v, small)  s = Sqrt(e)"
STANDARDISE = f"m = ReduceMean(x, last)  d = Sub(x, m)  {ROOT.format('d')}"
IMAGE = {"x": (2, 16, 8, 8), "w": spread(32, 16, 3, 3) / 12}


def written_out(body: str, **inputs) -> Sample:
    constants = {name: Fixed(value) for name, value in CONSTANTS.items() if name in body}
    return Sample(body, **{"x": (2, 4)} | inputs | constants)


ROWS = [
    written_out(f"{STANDARDISE}  y = Div(d, s)"),
    written_out(f"{STANDARDISE}  u = Div(d, s)  t = Mul(w, u)  y = Add(t, b)", w=(4,), b=(4,)),
    written_out(f"{ROOT.format('x')}  r = Reciprocal(s)  u = Mul(x, r)  y = Mul(w, u)", w=(4,)),
    written_out(f"{STANDARDISE}  y = Div(d, s)".replace("last", "first"), x=(4, 2)),
    written_out(f"{ROOT.format('x')}  y = Div(x, s)"),
    written_out(
        """c = Mul(x, x)  p = Mul(c, x)  a = Mul(p, cubic)  b = Add(x, a)  z = Mul(b, slope)  e = Tanh(z)
        g = Add(e, one)  t = Mul(x, g)  y = Mul(t, half)"""
    ),
    written_out("u = Div(x, root)  e = Erf(u)  g = Add(e, one)  t = Mul(x, g)  y = Mul(t, half)"),
    written_out("g = Sigmoid(x)  y = Mul(g, x)"),
    written_out("n = Neg(x)  e = Exp(n)  d = Add(one, e)  y = Div(one, d)"),
    written_out("p = Softmax(x)  bad = IsNaN(p)  y = Where(bad, zero, p)"),
    written_out("p = Softmax(x)  y = MatMul(p, v)", x=(2, 3, 4), v=(2, 4, 2)),
    written_out("q = Div(x, b)  y = Atan(q)", b=(2, 4)),
    written_out("e = Exp(x)  d = Add(e, one)  y = Log(d)"),
    written_out("p = Sigmoid(x)  y = Log(p)"),
    written_out("p = Softmax(x)  y = Log(p)"),
    written_out("l = Log(x)  y = Softmax(l)", x=positive(2, 4)),
    written_out("l = Log(x)  s = Add(l, b)  y = Softmax(s)", x=positive(2, 4), b=(4,)),
    written_out("l = LogSoftmax(x)  y = GatherElements<axis=1>(l, i)", i=[[3], [0]]),
    Sample("o = Optional(x)  y = OptionalGetElement(o)", x=(3,)),
    Sample("c = Conv<pads=[1,1,1,1]>(x, w)  y = Tanh(c)", **IMAGE),
    Sample("c = Conv<strides=[2,2]>(x, w)  y = MaxPool<kernel_shape=[2,2]>(c)", **IMAGE),
    # Large enough for im2col, and for Winograd.
    Sample(
        "c = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w)  y = MaxPool<kernel_shape=[2,2]>(c)",
        **IMAGE | {"x": (2, 16, 12, 12)},
    ),
    Sample("c = Conv<pads=[1,1,1,1]>(x, w)  y = Relu(c)", **IMAGE | {"x": (2, 16, 16, 16)}),
    written_out(
        "k = Less(x, two)  c = Compress(x, k)  s = SplitToSequence(c)  y = ConcatFromSequence<axis=0>(s)"
    ),
    Sample(
        """s = ReduceSum<keepdims=0>(x)  k = Constant<value_float=1e4>()  c = Greater(s, k)
        y = If(c) <then_branch = t () => (float[3] p) { p = Mul(x, w) },
            else_branch = e () => (float[3] q) { q = Sin(x) }>""",
        x=(3,),
        w=(3,),
    ),
    Sample(
        """y = If(c) <then_branch = t () => (float[3] p) { p = Cos(x) },
            else_branch = e () => (float[3] q) { q = Sin(x) }>""",
        x=(3,),
        c=np.array(True),
    ),
    Sample(
        """y, ys = Loop(n, "", x) <body = b (int64 i, bool go, float[2, 3] h)
            => (bool more, float[2, 3] next, float[2, 3] seen) { more = Identity(go)  row = Gather(rows, i)
            m = MatMul(h, w)  a = Add(m, row)  next = Tanh(a)  seen = Mul(next, x) }>""",
        n=3,
        x=(2, 3),
        w=(3, 3),
        rows=(3, 3),
    ),
    Sample(
        """y, ys = Scan(x, rows) <num_scan_inputs=1, body = b (float[2] h, float[2] row)
            => (float[2] next, float[2] seen) { m = Mul(h, w)  next = Add(m, row)  seen = Sin(next) }>""",
        x=(2,),
        w=(2,),
        rows=(3, 2),
    ),
    # The braces close the graph and open a function.
    Sample(f"y = local.F(x, w) }} {LOCAL} F (a, b) => (c) {{ m = Mul(a, b)  c = Sin(m)", x=(3,), w=(3,)),
]
