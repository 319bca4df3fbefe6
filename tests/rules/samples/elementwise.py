import numpy as np
from sampling import Fixed, Sample, positive, spread

MASK = np.array([[True, False, True], [False, False, True]])
SMOOTH = ["Identity", "Neg", "Abs", "Exp", "Erf", "Sin", "Cos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh"]

SAMPLES = [
    *(Sample(f"y = {op}(a, b)", a=(2, 1, 3), b=positive(4, 1)) for op in ("Add", "Sub", "Mul", "Div")),
    Sample("y = Mul(a, a)", a=(3,)),
    Sample("y = Add(a, b)", a=(), b=(2, 3)),
    *(
        Sample(f"y = {op}(a, b, c)", a=(2, 3), b=(3,), c=[[0.1], [-0.6]])
        for op in ("Sum", "Mean", "Max", "Min")
    ),
    Sample("y = Max(a)", a=(3,)),
    Sample("y = Min(a, b)", a=(2, 3), b=(3,), options={"ties": "first"}),
    Sample("y = Mod<fmod=1>(a, b)", a=[4.3, -2.2, 0.4], b=[1.5]),
    Sample("y = Pow(a, b)", a=positive(2, 3), b=(3,)),
    *(Sample("y = Pow(a, b)", a=(4,), b=Fixed(n)) for n in (0.0, 1.0, 2.0, 3.0, 3)),
    Sample("y = Pow(a, b)", a=positive(4), b=Fixed(-0.5)),
    Sample("y = Where(c, a, b)", c=MASK, a=(3,), b=(4, 1, 1)),
    Sample("s = Sqrt(a)  t = Mul(s, b)  y = Where(c, t, b)", c=MASK, a=positive(3), b=(2, 3)),
    Sample("y = Clip(x, low, high)", x=(6,), low=-0.5, high=1.0),
    Sample("y = Clip(x, low, high)", x=(6,), low=0.5, high=-0.5),
    Sample("y = Clip(x, low)", x=(6,), low=-0.5),
    Sample('y = Clip(x, "", high)', x=(6,), high=0.5),
    Sample(
        "y = Clip(x, low, high)", x=np.float32(2), low=np.zeros(1, np.float32), high=np.ones(1, np.float32)
    ),
    Sample("y = PRelu(x, slope)", x=(2, 3, 2), slope=(3, 1)),
    Sample("wide = Cast<to=11>(x)  y = CastLike(wide, like)", x=(3,), like=Fixed([0.0])),
    *(
        Sample(f"y = {op}(x)", x=(2, 3))
        for op in [
            "Identity",
            "Neg",
            "Abs",
            "Exp",
            "Erf",
            "Sin",
            "Cos",
            "Atan",
            "Sinh",
            "Cosh",
            "Tanh",
            "Asinh",
        ]
    ),
    *(Sample(f"y = {op}(x)", x=positive(2, 3)) for op in ("Reciprocal", "Sqrt", "Log")),
    *(Sample(f"y = {op}(x)", x=spread(4, low=-0.8, high=0.8)) for op in ("Tan", "Asin", "Acos", "Atanh")),
    Sample("y = Acosh(x)", x=positive(4) + 1),
    *(Sample(f"r = {op}(x)  y = Mul(r, x)", x=(2, 3)) for op in ("Floor", "Ceil", "Round", "Sign")),
]
