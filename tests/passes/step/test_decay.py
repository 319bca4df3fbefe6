import numpy as np
import pytest
from support import LOCAL, compile_model, normal
from weights import with_weights

from onnx_autodiff import Trainer

IMAGE = "p = Conv(x, kernel)  n = LpNormalization<axis=1>(p)"
FUNCTION = f"{LOCAL} Linear (a, w, b) => (c) {{ p = MatMul(a, w)  c = Add(p, b) }}"


@pytest.mark.parametrize(
    ("body", "decayed", "kept"),
    [
        (
            f"{IMAGE}  s = Mul(n, scale)  y = Add(s, shift)",
            {"kernel": (2, 2, 1, 1)},
            {"scale": (2, 3, 3), "shift": (1, 2, 1, 1)},
        ),
        ("y = LayerNormalization<axis=2>(x, scale, shift)", {}, {"scale": (3, 3), "shift": (3, 3)}),
        ("y = local.Linear(x, column, bias)", {"column": (3, 1)}, {"bias": (2, 3, 1)}),
        (
            "s = Constant<value_ints=[3, 3]>()  w = Reshape(flat, s)  p = MatMul(x, w)  y = PRelu(p, slopes)",
            {"flat": (9,)},
            {"slopes": (2, 1, 1)},
        ),
        (
            "i = ArgMax<axis=3, keepdims=0>(x)  e = Gather(table, i)  p = MatMul(x, w)  y = Add(p, e)",
            {"table": (3, 3), "w": (3, 3)},
            {},
        ),
        (
            """zero = Constant<value_int=0>()  s = Gather(x, zero)
            y = LSTM<hidden_size=2, direction="bidirectional">(s, w, r, b, , , , peepholes)""",
            {"w": (2, 8, 3), "r": (2, 8, 2)},
            {"b": (2, 16), "peepholes": (2, 6)},
        ),
        (
            """y = Scan(x, w, b) <num_scan_inputs=2,
            body = layer (float[1, 2, 3, 3] h, float[3, 3] u, float[3] c)
            => (float[1, 2, 3, 3] o) { p = MatMul(h, u)  o = Add(p, c) }>""",
            {"w": (2, 3, 3)},
            {"b": (2, 3)},
        ),
        (
            """n = Constant<value_int=2>()
            y = Loop(n, , x) <body = layer (int64 i, bool c, float[1, 2, 3, 3] h)
            => (bool d, float[1, 2, 3, 3] o)
            { d = Identity(c)  u = Gather(w, i)  e = Gather(b, i)  p = MatMul(h, u)  o = Add(p, e) }>""",
            {"w": (2, 3, 3)},
            {"b": (2, 3)},
        ),
    ],
    ids=["written-out norm", "norm of two axes", "call", "reshaped", "embedding", "LSTM", "Scan", "Loop"],
)
def test_matrices_are_told_by_their_role(body, decayed, kept):
    text = f"g (float[1, 2, 3, 3] x) => (float cost) {{ {body}  cost = ReduceSum<keepdims=0>(y) }}"
    source = with_weights(text + FUNCTION * ("local" in body), **decayed, **kept)
    states = []
    for decay in 0, 0.5:
        optimizer = f"sgd,lr=0.1,weight_decay={decay},decay=matrices"
        trainer = Trainer(compile_model(source, wrt=[*decayed, *kept], optimizer=optimizer), threads=1)
        trainer.step({"x": normal(1, 2, 3, 3)})
        states.append(dict(trainer.state))
    assert {name for name, x in states[0].items() if not np.array_equal(x, states[1][name])} == set(decayed)
