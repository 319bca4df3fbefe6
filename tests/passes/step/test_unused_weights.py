import numpy as np
import pytest
from support import LOCAL, compile_model, manifest, normal
from weights import with_weights

from onnx_autodiff import Trainer, check

PORTS = "g (float[N, 3] x, bool a, bool b, int64 n) => (float[N, 3] y)"
ADAMW = {"loss": "mse", "optimizer": "adamw,lr=0.1,weight_decay=0.5"}


def choice(result, condition, then, otherwise):
    """`then` and `otherwise` give their results the name $."""
    branches = [
        f"{side}_branch = {side} () => (float[N, 3] $) {{ {body} }}".replace("$", f"{result}_{side}")
        for side, body in (("then", then), ("else", otherwise))
    ]
    return f"{result} = If({condition}) <{', '.join(branches)}>"


def loop(body):
    return f"""y = Loop(n, , h) <body = body (int64 i, bool c, float[N, 3] s) => (bool d, float[N, 3] r)
    {{ d = Identity(c)  {body} }}>"""


USE, SKIP = "$ = MatMul(h, v)", "$ = Neg(h)"
INNER = choice("inner", "b", USE, SKIP) + " $ = Sin(inner)"
FUNCTION = f"{LOCAL} F (h, v, a) => (r) {{ {choice('r', 'a', USE, SKIP)} }}"
SCAN = f"""zero = Constant<value_ints=[0]>()  p = Unsqueeze(a, zero)  q = Unsqueeze(b, zero)
    both = Concat<axis=0>(p, q)
    y, all = Scan(h, both) <num_scan_inputs=1, scan_output_axes=[1],
        body = body (float[N, 3] s, bool c) => (float[N, 3] r, float[N, 3] o)
        {{ {choice("r", "c", "$ = MatMul(s, v)", "$ = Neg(s)")}  o = Neg(s) }}>"""
# Each way to read v, and when it does.
FORMS = {
    "else": (choice("y", "a", SKIP, USE), lambda a, b, n: not a),
    "nested": (choice("y", "a", INNER, SKIP), lambda a, b, n: a and b),
    "prepared outside": (
        "t = Transpose(v)" + choice("y", "a", "$ = MatMul(h, t)", SKIP),
        lambda a, b, n: a,
    ),
    "in a row": (
        choice("k", "a", USE, SKIP) + choice("y", "b", "$ = Sin(k)", SKIP),
        lambda a, b, n: a and b,
    ),
    "two calls": ("k = local.F(h, v, a)  y = local.F(k, v, b)", lambda a, b, n: a or b),
    "loop": (loop("r = MatMul(s, v)"), lambda a, b, n: n),
    "call in a loop": (loop("r = local.F(s, v, a)"), lambda a, b, n: a and n),
    "scan": (SCAN, lambda a, b, n: a or b),
}


def source(body):
    text = f"{PORTS} {{ h = MatMul(x, u)  {body} }} {FUNCTION if 'local' in body else ''}"
    return with_weights(text, u=(3, 3), v=(3, 3))


def batch(a, b=True, n=1, seed=0):
    steering = {"a": np.array(bool(a)), "b": np.array(bool(b)), "n": np.array(n)}
    return {"x": normal(4, 3, seed=seed), "y_target": normal(4, 3, seed=seed + 9)} | steering


@pytest.mark.parametrize("form", FORMS)
def test_a_weight_and_its_state_move_only_when_it_ran(form):
    body, is_read = FORMS[form]
    trainer = Trainer(compile_model(source(body), **ADAMW), threads=1)
    for steering in (1, 1, 2), (0, 1, 2), (1, 0, 0), (0, 0, 1), (1, 1, 0):
        before = dict(trainer.state)
        trainer.step(batch(*steering))
        moved = {name for name, x in before.items() if (trainer.state[name] != x).any()}
        assert moved - {"step", "u", "u_m", "u_v"} == (
            {"v", "v_m", "v_v"} if is_read(*steering) else {"v_missed"}
        )
        assert "u" in moved


@pytest.mark.parametrize("accumulate", [1, 2])
def test_branches_train_as_in_pytorch(accumulate):
    torch = pytest.importorskip("torch")
    model = compile_model(source(choice("y", "a", USE, SKIP)), **ADAMW, accumulate=accumulate, clip_norm=1)
    trainer = Trainer(model, threads=1)
    u, v = (torch.tensor(trainer.state[name], requires_grad=True) for name in "uv")
    optimizer = torch.optim.AdamW([u, v], lr=0.1, weight_decay=0.5, foreach=False)
    for run, a in enumerate([0, 0, 1, 0, 0, 0, 0, 1, 1, 1], 1):
        feeds = batch(a, seed=run)
        trainer.step(feeds)
        h = torch.tensor(feeds["x"]) @ u
        (((h @ v if a else -h) - torch.tensor(feeds["y_target"])).square().mean() / accumulate).backward()
        if run % accumulate == 0:
            torch.nn.utils.clip_grad_norm_([u, v], 1)
            optimizer.step()
            optimizer.zero_grad()
    np.testing.assert_allclose([trainer.state["u"], trainer.state["v"]], [u.detach(), v.detach()], atol=1e-5)


def test_a_gradient_of_zero_from_a_branch_that_ran_still_decays():
    trainer = Trainer(compile_model(source(choice("y", "a", USE, SKIP)), **ADAMW), threads=1)
    before = trainer.state["v"]
    trainer.step(batch(True) | {"x": np.zeros((4, 3), np.float32)})
    np.testing.assert_allclose(trainer.state["v"], 0.95 * before, rtol=1e-6)


def test_a_weight_that_both_branches_read_needs_no_condition():
    model = compile_model(source(choice("y", "a", USE, "$ = Gemm<transB=1>(h, v)")), **ADAMW)
    assert "v_missed" not in manifest(model)["state"]


def test_an_unused_weight_is_not_decayed():
    trainer = Trainer(compile_model(source("y = Neg(h)"), **ADAMW, wrt=["u", "v"], allow_unused=True))
    before = trainer.state["v"]
    trainer.step(batch(True))
    np.testing.assert_array_equal(trainer.state["v"], before)


def test_the_step_passes_the_check():
    assert check(compile_model(source(FORMS["call in a loop"][0]), **ADAMW), batch(True)).status == "passed"


def test_plain_sgd_loads_with_its_rate_captured_by_several_branches():
    source = """g (float[N, 2] x, bool c) => (float[N, 2] y)
        <float[2] a = {1, 2}, float[2] b = {3, 4}, float[2] w = {5, 6}> {
        h = Mul(x, w)
        y = If(c) <then_branch = t () => (float[N, 2] p) { p = Mul(h, a) },
                   else_branch = e () => (float[N, 2] q) { q = Mul(h, b) }> }"""
    assert check(compile_model(source, loss="mse", optimizer="sgd")).status == "passed"
