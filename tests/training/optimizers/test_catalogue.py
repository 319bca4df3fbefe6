import numpy as np
import onnx
import pytest
from support import compile_model, manifest, names, normal, parse, runner

from onnx_autodiff import AutodiffError

START = {"w": normal(4, 3), "b": normal(3)}
BATCHES = [{"x": normal(5, 4, seed=step)} for step in range(20)]


def source(dtype="float"):
    model = parse(
        f"""g ({dtype}[N, 4] x) => ({dtype} cost)
        {{ p = MatMul(x, w)  h = Add(p, b)  t = Sin(h)  cost = ReduceSumSquare<keepdims=0>(t) }}"""
    )
    numpy_type = np.float32 if dtype == "float" else np.dtype(dtype)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(x.astype(numpy_type), name) for name, x in START.items()
    )
    return model


def train(model, batches):
    """The loop of any host: run, and feed the state back."""
    run, carried = runner(model), manifest(model)["state"]
    required = set(carried) - set(names(model.graph.initializer))
    state = {
        info.name: np.zeros([dim.dim_value for dim in info.type.tensor_type.shape.dim], np.float32)
        for info in model.graph.input
        if info.name in required
    }
    for batch in batches:
        results = run(state | batch)
        state |= {name: results[output] for name, output in carried.items()}
    return state


def train_in_torch(make, clip_norm=None, accumulate=1):
    torch = pytest.importorskip("torch")
    weights = {
        name: torch.tensor(value, dtype=torch.float64, requires_grad=True) for name, value in START.items()
    }
    optimizer = make(torch.optim, weights)
    for step, batch in enumerate(BATCHES, 1):
        cost = (
            torch.sin(torch.tensor(batch["x"], dtype=torch.float64) @ weights["w"] + weights["b"])
            .square()
            .sum()
        )
        (cost / accumulate).backward()
        if step % accumulate == 0:
            if clip_norm:
                torch.nn.utils.clip_grad_norm_(weights.values(), clip_norm)
            optimizer.step()
            optimizer.zero_grad()
    return {name: value.detach().numpy() for name, value in weights.items()}


def assert_same_weights(got, want):
    for name in START:
        assert np.abs(want[name] - START[name]).max() > 1e-3
        np.testing.assert_allclose(got[name], want[name], atol=5e-6, err_msg=name)


CASES = [
    ("SGD", {}),
    ("SGD", {"lr": 0.01, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.01, "momentum": 0.5, "nesterov": True, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.02, "betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.02, "weight_decay": 0.3}),
    ("Adamax", {}),
    ("Adamax", {"eps": 0.1, "weight_decay": 0.1}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 2.0}),
    ("RMSprop", {}),
    ("RMSprop", {"lr": 0.002, "alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Adadelta", {}),
    ("Adadelta", {"rho": 0.5, "eps": 1e-4, "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("name", "keys"), CASES)
def test_twenty_steps_equal_pytorchs(name, keys):
    ours = {key: value for key, value in keys.items() if key != "betas"}
    ours |= dict(zip(("beta1", "beta2"), keys.get("betas", ()), strict=False))
    model = compile_model(
        source(), optimizer=",".join([name, *(f"{key}={value}" for key, value in ours.items())])
    )
    want = train_in_torch(lambda optim, weights: getattr(optim, name)(weights.values(), **keys))
    assert_same_weights(train(model, BATCHES), want)


def test_clipping_accumulation_and_decay_that_skips_vectors():
    def make(optim, weights):
        return optim.AdamW(
            [{"params": [weights["w"]]}, {"params": [weights["b"]], "weight_decay": 0}],
            0.02,
            eps=1,
            weight_decay=0.5,
        )

    model = compile_model(
        source(), optimizer="adamw,lr=9,eps=1,weight_decay=0.5,decay=matrices", clip_norm=2, accumulate=4
    )
    batches = [batch | {"learning_rate": np.array(0.02, np.float32)} for batch in BATCHES]
    assert_same_weights(train(model, batches), train_in_torch(make, clip_norm=2, accumulate=4))


def test_lamb_follows_its_definition():
    slopes = runner(compile_model(source()))
    weights, m, v = {name: x.astype(float) for name, x in START.items()}, {}, {}
    for step, batch in enumerate(BATCHES, 1):
        found = slopes(batch | {name: x.astype(np.float32) for name, x in weights.items()})
        for name, w in weights.items():
            g = found[f"{name}_grad"].astype(float)
            m[name], v[name] = 0.9 * m.get(name, 0) + 0.1 * g, 0.999 * v.get(name, 0) + 0.001 * g * g
            direction = m[name] / (1 - 0.9**step) / (np.sqrt(v[name] / (1 - 0.999**step)) + 1e-6) + 0.1 * w
            weights[name] = w - 0.01 * np.linalg.norm(w) / np.linalg.norm(direction) * direction
    assert_same_weights(
        train(compile_model(source(), optimizer="lamb,lr=0.01,weight_decay=0.1"), BATCHES), weights
    )


def test_half_precision_keeps_updates_that_are_too_small_for_it():
    halves = [{"x": batch["x"].astype(np.float16)} for batch in BATCHES]
    state = train(compile_model(source("float16"), optimizer="sgd,lr=1e-5,loss_scale=64"), halves)
    want = train(compile_model(source(), optimizer="sgd,lr=1e-5"), BATCHES)
    assert (state["w"].dtype, state["step"]) == (np.float16, 20)
    moved = state["w_master"] - START["w"].astype(np.float16)
    np.testing.assert_allclose(moved, want["w"] - START["w"], atol=5e-6)
    np.testing.assert_array_equal(state["w"], state["w_master"].astype(np.float16))


def test_an_overflow_skips_the_update_and_halves_the_scale():
    state = train(
        compile_model(source("float16"), optimizer="adam,loss_scale=60000"),
        [{"x": np.full((5, 4), np.inf, np.float16)}],
    )
    assert (state["step"], state["loss_scale"]) == (0, 30000)
    np.testing.assert_array_equal(state["w"], START["w"].astype(np.float16))


def test_an_input_of_dynamic_shape_is_updated_on_request():
    model = compile_model(
        "g (float[N] x) => (float y) { y = ReduceSumSquare<keepdims=0>(x) }", wrt="x", optimizer="adam,lr=0.1"
    )
    run, state = runner(model), {"x": normal(3)}
    for _ in range(200):
        results = run(state)
        state = {name: results[output] for name, output in manifest(model)["state"].items()}
    np.testing.assert_allclose(state["x"], 0, atol=1e-3)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"optimizer": "adamm"}, "Did you mean 'adam'"),
        ({"optimizer": "adam,betas=0.9"}, "no key 'betas'"),
        ({"optimizer": "adam,beta1=1"}, "out of range"),
        ({"optimizer": "sgd,lr=fast"}, "a number"),
        ({"optimizer": "sgd,nesterov"}, "needs a momentum"),
        ({"optimizer": "sgd", "of": "t"}, "one scalar"),
        ({"optimizer": "sgd", "wrt": "h"}, "is computed"),
        ({"clip_norm": 1}, "needs an --optimizer"),
        ({"optimizer": "sgd", "accumulate": 0}, "positive whole"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(AutodiffError, match=message):
        compile_model(source(), **keywords)
