from support import LOCAL, parse

from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.reporting.inspection import inspect_model

MODEL = f"""top (float[4] x) => (float[4] y) {{ a, same = local.Outer(x)  y = Mul(a, same) }}
    {LOCAL} Outer (p) => (r, q) {{ q = Identity(p)  r = local.Inner(p) }}
    {LOCAL} Inner (u) => (w) {{ noise = RandomNormalLike(u)  t = Mul(u, noise)  w = Sin(t) }}"""


def test_facts_are_carried_through_calls_and_savings_are_counted():
    top, outer, inner = inspect_model(load_model(parse(MODEL)), Options()).graphs
    assert [(branch.depth, branch.random) for branch in (top, outer, inner)] == [
        (0, True),
        (1, True),
        (2, True),
    ]
    assert outer.aliases == {"q": "p"}
    assert (inner.saved["add-fwd-outputs"].bytes, inner.saved["recompute-minimal"].bytes) == (32, 16)


def test_activation_memory_is_estimated_for_given_sizes():
    text = (
        "g (float[N, 4] x) => (float[N, 4] y) { a = Sin(x)  b = Sin(a)  c = Sin(b)  d = Sin(c)  y = Sin(d) }"
    )

    def held(sizes, **keywords):
        return inspect_model(load_model(parse(text)), Options(**keywords), sizes).activations

    assert held({}).unknown == 4
    assert (held({"N": 10}).bytes, held({"N": 10}, memory_budget=0.5).bytes) == (640, 320)
