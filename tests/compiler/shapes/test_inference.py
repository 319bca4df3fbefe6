import pytest
from support import parse

from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.inference import Inference

CONSTANTS = "int64[1] zero = {0}, int64[1] one = {1}, int64[1] rest = {-1}, int64[1] two = {2}"
STEP = "step (int64 i, bool go, float[A, B] h) => (bool more, float[C, D] next)"

CASES = {
    "shape arithmetic": (
        "s = Shape<end=1>(x)  t = Concat<axis=0>(s, rest, two)  y = Reshape(x, t)",
        "float[N, 3, 2]",
    ),
    "an exporter's expand": (
        "s = Shape(x)  e = Equal(s, rest)  t = Where(e, one, s)  y = Expand(one, t)",
        "int64[N, 6]",
    ),
    "a transform whose length arrives at run time": (
        "u = Unsqueeze(x, two)  size = Size(z)  y = DFT<axis=1>(u, size)",
        "float[N, ?, 2]",
    ),
    "a broadcast of two unknown sizes": ("y = Add(x, z)", "float[?, 6]"),
    "an operator left to onnx": ("y = ArgMax<axis=1>(x)", "int64[N, 1]"),
    "a carried value that keeps its shape": (
        f'y = Loop(n, "", x) <body = {STEP} {{ more = Identity(go)  next = Mul(h, x) }}>',
        "float[N, 6]",
    ),
    "a carried value that grows": (
        f'y = Loop(n, "", x) <body = {STEP} {{ more = Identity(go)  next = Concat<axis=1>(h, h) }}>',
        "float[N, ?]",
    ),
}


def inferred(body, stale=""):
    text = f"g (float[N, 6] x, float[K, 6] z, int64 n) => (y) <{CONSTANTS}{stale}> {{ {body} }}"
    model = load_model(parse(text)).model
    Inference(model).top()
    return str(facts_of(model.graph.outputs[0]))


@pytest.mark.parametrize("name", CASES)
def test_what_is_proven(name):
    body, expected = CASES[name]
    assert inferred(body) == expected


def test_a_stale_declaration_is_not_believed():
    assert inferred("t = Neg(x)  y = Neg(t)", ", float[1, 6] t") == "float[N, 6]"
