import numpy as np
import pytest
from support import normal
from weights import with_weights

from onnx_autodiff import AutodiffError, Trainer
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import to_proto
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.pipeline import compile_source
from onnx_autodiff.runtime.step.updates import LastWindow, count_updates, migrate_state, review_updates

MODEL = """g ({0}[N, 4] x, bool a) => ({0}[N, 3] y) {{ p = MatMul(x, w)  y = If(a) <
    then_branch = t () => ({0}[N, 3] q) {{ q = MatMul(p, v) }},
    else_branch = e () => ({0}[N, 3] r) {{ r = Neg(p) }}> }}"""


def compiled(dtype="float32", **keywords):
    weights = {"w": normal(4, 3).astype(dtype), "v": normal(3, 3).astype(dtype)}
    source = with_weights(MODEL.format(dtype.removesuffix("32")), **weights)
    return compile_source(
        load_model(source), Options.parse(loss="mse", optimizer="adamw,lr=0.1,loss_scale=8", **keywords)
    )


def after(result, sizes, state=(), scale=1):
    trainer = Trainer(to_proto(result.model), threads=1)
    trainer.state.update(state)
    for size in sizes:
        trainer.step({"x": scale * normal(size, 4), "y_target": normal(size, 3), "a": np.array(False)})
    return dict(trainer.state)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_short_window_is_applied_like_a_full_one_of_its_length(dtype):
    result = compiled(dtype, accumulate=5, clip_norm=0.5)
    state = after(result, [1, 3])
    kept = {name: x.copy() for name, x in state.items()}
    closed = LastWindow(result).applied(state, 0.1)
    want = after(compiled(dtype, accumulate=2, clip_norm=0.5), [1, 3])
    for name in "w", "v", "step":
        np.testing.assert_allclose(closed[name], want[name], rtol=1e-6)
    np.testing.assert_equal(state, kept)


def test_an_empty_window_applies_nothing():
    result = compiled(accumulate=2)
    state = after(result, [1, 3])
    assert LastWindow(result).applied(state, 0.1) is state


def test_state_without_the_later_counters_goes_on_in_mid_window():
    result = compiled(accumulate=3)
    older = {name: x for name, x in after(result, [2]).items() if x.ndim or name in ("step", "accumulated")}
    fresh = after(result, [])
    migrated = migrate_state(result.manifest, older, fresh)
    assert older.keys() < migrated.keys() == fresh.keys()
    np.testing.assert_array_equal(after(result, [2, 1], migrated)["w"], after(result, [2, 2, 1])["w"])


def test_skipped_updates_are_counted_and_reported():
    result = compiled("float16")
    assert review_updates(result.manifest, after(result, [2])) == []
    overflowed = after(result, [2] * 200, scale=np.nan)
    with pytest.raises(AutodiffError, match=r"every update \(200\) was skipped"):
        review_updates(result.manifest, overflowed)
    recovered = after(result, [2], overflowed)
    assert count_updates(result.manifest, recovered) == (1, 200)
    assert "200 of 201 updates were skipped" in review_updates(result.manifest, recovered)[0]
