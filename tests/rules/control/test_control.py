import numpy as np
import pytest
from support import (
    LOCAL,
    assert_gradients_match,
    compile_model,
    count,
    f32,
    gradients,
    manifest,
    nodes,
    normal,
    parse,
    run,
)

from onnx_autodiff import AutodiffError
from onnx_autodiff.compiler.options import STRATEGIES

N = np.array


def loop(body, ports="float[N] next", carried="float[N] h", start="x"):
    return f"""Loop(n, "", {start}) <body = step (int64 i, bool go, {carried}) => (bool more, {ports})
        {{ more = Identity(go)  {body} }}>"""


GROWING = loop("t = Tanh(h)  u = Sin(t)  next = Concat<axis=0>(h, u)", "float[B] next", "float[A] h")
PROGRAMS = {
    "attributes, defaults and an omitted input": (
        f"""g (float[3] x, float[3] w) => (float[3] y) {{
            a = local.Leak<slope=0.5>(x)  b = local.Leak(a, high)
            high = ReduceMax<keepdims=0>(w)  y = Mul(b, w) }}
        {LOCAL} Leak <slope: float = 0.2> (p, top) => (r) {{
            q = LeakyRelu<alpha: float = @slope>(p)  r = Clip(q, "", top) }}""",
        [{"x": f32(-1, 0.3, 2), "w": f32(0.5, -1, 1)}],
    ),
    "one function at several sizes and ranks": (
        f"""g (float[3] x, float[N] w, float[2, 1] v) => (float[3] y, float[N] z, float[2, N] u) {{
            y = local.F(x, x)  z = local.F(w, w)  u = local.F(v, w) }}
        {LOCAL} F (p, q) => (r) {{ s = Mul(p, q)  t = Tanh(s)  r = Sin(t) }}""",
        [{"x": normal(3), "w": normal(4), "v": normal(2, 1)}],
    ),
    "branches that read different values, with different shapes": (
        """g (bool c, float[N] a, float[K] b) => (float[M] y) { y = If(c) <
            then_branch = yes () => (float[N] r) { t = Tanh(a)  r = Sin(t) },
            else_branch = no () => (float[K] s) { v = Exp(b)  s = Cos(v) }> }""",
        [{"c": N(c), "a": normal(3), "b": normal(2)} for c in (True, False)],
    ),
    "lookups and a stack": (
        "g (int64 n, float[N] x, float[N, T] rows) => (float[N] y, float[S, M] ys) { y, ys = "
        + loop(
            "row = Gather<axis=1>(rows, i)  m = Mul(h, row)  next = Tanh(m)  seen = Mul(next, x)",
            "float[N] next, float[N] seen",
        )
        + "}",
        [{"n": N(n), "x": normal(3), "rows": normal(3, 4)} for n in (4, 1, 0)],
    ),
    "carried values that swap, and one that is only passed on": (
        "g (int64 n, float[N] x, float[N] w) => (float[N] y) { flat = Shape(x)"
        "  none = ConstantOfShape(flat)  y, other, same = "
        + loop(
            "p = Mul(b, c)  q = Sin(a)",
            "float[N] p, float[N] q, float[N] c",
            "float[N] a, float[N] b, float[N] c",
            "none, x, w",
        )
        + "}",
        [{"n": N(n), "x": normal(3), "w": normal(3, seed=1)} for n in (3, 4, 0)],
    ),
    "a value that broadcasts in the first iteration alone": (
        "g (int64 n, float[K] x, float[N] w) => (float[M] y) { y = "
        + loop("next = Mul(h, w)", "float[B] next", "float[A] h")
        + "}",
        [{"n": N(n), "x": normal(1), "w": normal(3)} for n in (2, 0)],
    ),
    "a Scan along other axes and directions": (
        """g (float[2] h0, float[2, T] xs, float[T, 2] zs) => (float[2] h, float[2, T] ys, float[T, 2] us) {
            h, ys, us = Scan(h0, xs, zs) <num_scan_inputs = 2, scan_input_axes = [-1, 0],
                scan_input_directions = [1, 0], scan_output_axes = [1, 0], scan_output_directions = [0, 1],
                body = step (float[2] s, float[2] x, float[2] z) => (float[2] next, float[2] y, float[2] u) {
                    m = Mul(s, z)  a = Add(m, x)  next = Tanh(a)  y = Exp(a)  u = Sin(m) }> }""",
        [{"h0": normal(2), "xs": normal(2, 3), "zs": normal(3, 2)}],
    ),
}


def first_and_second_order(text, cases, **keywords):
    source = parse(text)
    first = compile_model(
        source, wrt=[name for name, x in cases[0].items() if x.dtype.kind == "f"], **keywords
    )
    listed = manifest(first)
    second = compile_model(
        first, wrt=list(listed["gradients"]), of=list(listed["gradients"].values()), allow_unused=True
    )
    for feeds in cases:
        assert_gradients_match(first, second, assert_gradients_match(source, first, feeds), directions=1)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_gradients(name, strategy):
    first_and_second_order(*PROGRAMS[name], stitch=strategy)


@pytest.mark.parametrize("strategy", sorted(set(STRATEGIES) - {"add-fwd-outputs"}))
def test_a_carried_value_may_grow(strategy):
    text = f"g (int64 n, float[N] x) => (float[M] y) {{ y = {GROWING} }}"
    first_and_second_order(text, [{"n": N(n), "x": normal(2)} for n in (3, 0)], stitch=strategy)


def test_what_changes_shape_cannot_be_saved():
    text = f"g (int64 n, float[N] x) => (float[M] y) {{ y = {GROWING} }}"
    with pytest.raises(AutodiffError, match=r"'t'.*shape may change"):
        compile_model(text, stitch="add-fwd-outputs")
    assert count(compile_model(text, stitch="add-fwd-outputs", recompute="t"), "Tanh") == 2


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_random_value_of_changing_shape_is_kept(strategy):
    body = "noise = RandomUniformLike(h)  noisy = Mul(h, noise)  next = Concat<axis=0>(noisy, noisy)"
    text = f"g (int64 n, float[1] x) => (float[M] y) {{ y = {loop(body, 'float[B] next', 'float[A] h')} }}"
    model = compile_model(text, stitch=strategy)
    results = run(model, {"n": N(3), "x": f32(1), "y_grad": np.ones(8, np.float32)})
    assert count(model, "RandomUniformLike") == 1
    np.testing.assert_allclose(results["x_grad"], [results["y"].sum()], rtol=1e-5)


def test_a_lookup_is_scattered_once_after_the_loop():
    model = compile_model(PROGRAMS["lookups and a stack"][0], wrt="rows")
    scatters = [node for node in nodes(model) if node.op_type.startswith("Scatter")]
    assert scatters
    assert all(node in model.graph.node for node in scatters)


def test_a_function_is_differentiated_once_for_each_set_of_active_inputs():
    text = f"""g (float[2] x, float[3] w, float[2] k) => (float[2] y, float[3] z) {{
        a = local.F(x, x)  b = local.F(a, a)  y = local.F(b, k)  z = local.F(w, w) }}
        {LOCAL} F (p, q) => (r) {{ s = Mul(p, q)  r = Sin(s) }}"""
    model = compile_model(text, wrt=["x", "w"])
    assert [function.name for function in model.functions] == ["F", "F_grad", "F_grad_1"]
    assert {len(node.output) for node in model.graph.node if node.op_type == "F"} == {2}


def test_an_unused_output_gets_no_seed_and_an_alias_is_not_saved():
    text = f"""g (float[2] x) => (float[2] y) {{ y, idle = local.F(x) }}
        {LOCAL} F (p) => (r, s) {{ q = local.Same(p)  r = Sin(q)  s = Exp(p) }}
        {LOCAL} Same (p) => (q) {{ q = Identity(p) }}"""
    functions = {function.name: function for function in compile_model(text).functions}
    assert (len(functions["F"].output), len(functions["F_grad"].input)) == (2, 2)


def test_an_overload_can_be_called_from_a_function():
    model = parse(
        f"""g (float[2] x) => (float[2] y) {{ y = local.Outer(x) }}
        {LOCAL} Outer (p) => (r) {{ q = local.F:twice(p)  r = local.F(q) }}
        <domain: "local", overload: "twice", opset_import: ["": 18]> F (p) => (r) {{ r = Add(p, p) }}
        {LOCAL} F (p) => (r) {{ r = Mul(p, p) }}"""
    )
    np.testing.assert_allclose(
        gradients(compile_model(model), {"x": f32(1, 2)}, {"y": f32(1, 1)})["x"], [8, 16]
    )


def test_a_weight_inside_a_branch_is_trained():
    text = """g (bool c, float[1, 2] x) => (float[1, 2] y) { y = If(c) <
        then_branch = yes () => (float[1, 2] r) <float[2, 2] w = {1, 2, 3, 4}> { r = MatMul(x, w) },
        else_branch = no () => (float[1, 2] s) { s = Neg(x) }> }"""
    found = gradients(compile_model(text), {"c": N(True), "x": f32([1, 2])}, {"y": f32([1, 1])})
    np.testing.assert_allclose(found["w"], [[1, 1], [2, 2]])


def test_a_wrong_port_count_is_named():
    text = """g (bool c, float[1] x) => (float[1] y) { [fork] y = If(c) <
        then_branch = yes () => (float[1] r, float[1] extra) { r = Neg(x)  extra = Abs(x) },
        else_branch = no () => (float[1] s) { s = Neg(x) }> }"""
    with pytest.raises(AutodiffError, match=r"fork.*'yes' to have 1 outputs, but it has 2"):
        compile_model(text)


def test_the_value_that_cannot_be_saved_is_named_from_inside_a_branch():
    branches = """then_branch = yes () => (float[N] r) { wide = Concat<axis=0>(h, h)  s = Sin(wide)
        peak = ReduceMax(s)  r = Mul(h, peak) }, else_branch = no () => (float[N] t) { t = Neg(h) }"""
    text = f"g (int64 n, bool c, float[N] x) => (float[N] y) {{ y = {loop(f'next = If(c) <{branches}>')} }}"
    with pytest.raises(AutodiffError, match=r"'(s|wide)', from .*If"):
        compile_model(text, stitch="add-fwd-outputs")


NESTED = """g (float[N, 3] x, bool d) => (float[N, 3] y) <float[40] v = {{{}}}, float zero = {{0}}> {{
    {}  mean = ReduceMean<keepdims=0>(k)  c = Greater(mean, zero)
    y = If(d) <else_branch = off () => (float[N, 3] r) {{ r = Neg(x) }},
        then_branch = on () => (float[N, 3] q) {{
            u = If(c) <then_branch = yes () => (float[N, 3] t) {{ t = Tanh(x) }},
                else_branch = no () => (float[N, 3] e) {{ s = Sin(x)  e = Mul(s, x) }}>
            q = Tanh(u) }}> }}"""


def nested(entry, condition="k = Tanh(v)"):
    return parse(NESTED.format(", ".join([str(entry)] * 40), condition))


@pytest.mark.parametrize("entry", [1, -1])
def test_a_branch_that_frozen_weights_decide_is_inlined(entry):
    source = nested(entry)
    model = compile_model(source, wrt="x")
    assert count(model, "If") == 2
    assert_gradients_match(source, model, {"x": normal(2, 3), "d": N(True)})


def test_a_branch_that_trained_weights_or_chance_decide_stays():
    model = compile_model(nested(1), wrt=["x", "v"], allow_unused=True)
    feeds, seeds = {"x": normal(2, 3), "d": N(True), "v": -np.ones(40, "f")}, {"y": normal(2, 3)}
    want = gradients(compile_model(nested(-1), wrt="x"), feeds, seeds)
    np.testing.assert_allclose(gradients(model, feeds, seeds)["x"], want["x"], rtol=1e-5)
    assert count(compile_model(nested(1, "k = RandomNormalLike(v)"), wrt="x"), "If") == 4
