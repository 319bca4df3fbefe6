"""Rows for rules that the sample table leaves to other tests: patterns, control flow, images, integers."""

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

MS = "com.microsoft."
RANGES = {"s": np.float32(0.03), "t": np.float32(0.2), "ws": np.float32(0.004)}
RANGES |= {"z": np.uint8(128), "wz": np.uint8(120)}
MATRIX, PICTURE = (2, 4), (2, 2, 4, 4)
DYNAMIC = "q, k, p = DynamicQuantizeLinear(x)  r = {}  c = Cast<to=1>(r)  m = Mul(k, ws)  y = Mul(c, m)"
STATIC = "q = QuantizeLinear(x, s, z)  r = {}  y = DequantizeLinear(r, t, z)"


def quantized(body: str, x: tuple[int, ...], w: tuple[int, ...] = ()) -> Sample:
    """`s` and `z` quantize the input, `ws` and `wz` the weight, and `t` and `z` the result."""
    codes = np.random.default_rng(0).integers(0, 256, w).astype(np.uint8)
    return Sample(body, x=x, **{name: Fixed(value) for name, value in (RANGES | {"w": codes}).items()})


ROWS += [
    quantized(DYNAMIC.format("MatMulInteger(q, w, p, wz)"), MATRIX, (4, 3)),
    quantized(DYNAMIC.format("ConvInteger(q, w, p, wz)"), PICTURE, (3, 2, 2, 2)),
    quantized(f"y = {MS}DynamicQuantizeMatMul(x, w, ws, wz)", MATRIX, (4, 3)),
    quantized(f"q = {MS}QuantizeLinear(x, s, z)  y = {MS}DequantizeLinear(q, s, z)", MATRIX),
    *(
        quantized(STATIC.format(call), *shapes)
        for call, *shapes in [
            ("QLinearMatMul(q, s, z, w, ws, wz, t, z)", MATRIX, (4, 3)),
            ("QLinearConv(q, s, z, w, ws, wz, t, z)", PICTURE, (3, 2, 2, 2)),
            (f'{MS}QGemm(q, s, z, w, ws, wz, "", t, z)', MATRIX, (4, 3)),
            (f"{MS}QLinearAdd(q, s, z, w, ws, wz, t, z)", MATRIX, (4,)),
            (f"{MS}QLinearMul(q, s, z, w, ws, wz, t, z)", MATRIX, (4,)),
            (f"{MS}QLinearSigmoid(q, s, z, t, z)", MATRIX),
            (f"{MS}QLinearLeakyRelu<alpha=0.2>(q, s, z, t, z)", MATRIX),
            (f"{MS}QLinearSoftmax<axis=1, opset=13>(q, s, z, t, z)", MATRIX),
            (f"{MS}QLinearAveragePool<kernel_shape=[2, 2]>(q, s, z, t, z)", PICTURE),
            (f"{MS}QLinearGlobalAveragePool(q, s, z, t, z)", PICTURE),
            (f"{MS}QLinearConcat<axis=1>(t, z, w, ws, wz, q, s, z)", MATRIX, (2, 3)),
        ]
    ),
    quantized(
        f"c = Less(w, z)  {STATIC.format(f'{MS}QLinearWhere(c, q, s, z, w, ws, wz, t, z)')}", MATRIX, (4,)
    ),
]
