import numpy as np
import onnx
import pytest
from published import log_softmax, model_folder
from support import compile_model, manifest, normal, parse, run

from onnx_autodiff import AutodiffError, check

X, OURS, THEIRS = normal(2, 5, 4), normal(4, 3), 3 * normal(4, 3, seed=1)
MASK = np.array([[1, 1, 1, 1, 0], [1, 1, 0, 0, 0]])
PORTS = "float[N, T, 4] x, int64[N, T] mask"


def linear(w, output="logits", then="Identity", inputs=PORTS):
    model = parse(
        f"g ({inputs}) => (float[N, T, {w.shape[1]}] {output}) {{ z = MatMul(x, w)  {output} = {then}(z) }}"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    return model


def taught(student, teacher, folder, settings="", **flags):
    onnx.save(teacher, folder / "teacher.onnx")
    return compile_model(student, teacher=f"{folder / 'teacher.onnx'}{settings}", **flags)


def divergences(ours, theirs, temperature):
    log_q, log_p = (log_softmax(x / temperature) for x in (ours, theirs))
    return temperature**2 * (np.exp(log_p) * (log_p - log_q)).sum(-1)


@pytest.mark.parametrize("then", ["Identity", "Softmax"])
def test_logits_get_the_divergence_at_a_temperature(then, tmp_path):
    compiled = taught(linear(OURS, then=then), linear(THEIRS, then=then), tmp_path, ",temperature=2,scale=3")
    found = run(compiled, {"x": X, "mask": MASK})
    assert found["loss"] == pytest.approx(3 * divergences(X @ OURS, X @ THEIRS, 2).mean(), rel=1e-5)
    assert list(manifest(compiled)["gradients"]) == ["w"]
    assert check(compiled).status == "passed"


def test_a_lone_logit_stands_for_two_classes(tmp_path):
    ours, theirs = (np.pad(X @ w[:, :1], [(0, 0), (0, 0), (1, 0)]) for w in (OURS, THEIRS))
    found = run(taught(linear(OURS[:, :1]), linear(THEIRS[:, :1]), tmp_path), {"x": X, "mask": MASK})
    assert found["loss"] == pytest.approx(divergences(ours, theirs, 1).mean(), rel=1e-5)


def test_other_outputs_get_mse_where_the_mask_counts_and_add_to_a_loss(tmp_path):
    compiled = taught(linear(OURS, "y"), linear(THEIRS, "other"), tmp_path, ",mask=mask", loss="l1")
    found = run(compiled, {"x": X, "mask": MASK, "y_target": 0 * X[..., :3]})
    wanted = np.square(X @ (OURS - THEIRS))[MASK == 1].mean() + np.abs(X @ OURS).mean()
    assert found["loss"] == pytest.approx(wanted, rel=1e-5)


def test_a_decoder_that_teaches_itself_has_no_loss_and_its_cache_is_not_compared(tmp_path):
    folder = model_folder("decoder", tmp_path / "decoder")
    ids = np.array([[3, 9, 4]])
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "position_ids": ids - 3}
    found = run(compile_model(folder, teacher=folder), feeds | {"past_0": normal(1, 0, 8)})
    assert found["loss"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("teacher", "settings", "message"),
    [
        (linear(THEIRS[:, :2]), "", "same shape"),
        (linear(THEIRS, inputs="float[N, T, 4] x"), ",mask=other", "no input of the model"),
        (linear(normal(6, 3), inputs="float[N, T, 6] x"), "", "takes 'x' as"),
        (linear(THEIRS), ",temperature=0", "above 0"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(teacher, settings, message, tmp_path):
    with pytest.raises(AutodiffError, match=message):
        taught(linear(OURS), teacher, tmp_path, settings)


def test_the_classes_of_a_map_lie_where_the_user_says(tmp_path):
    def segmenter(w):
        model = parse("g (float[N, 4, 5, 3] x) => (float[N, 3, 5, 3] logits) { logits = Conv(x, w) }")
        model.graph.initializer.append(onnx.numpy_helper.from_array(w.T[..., None, None].copy(), "w"))
        return model

    with pytest.raises(AutodiffError, match="axis=1"):
        taught(segmenter(OURS), segmenter(THEIRS), tmp_path)
    pixels, compiled = normal(2, 5, 3, 4), taught(segmenter(OURS), segmenter(THEIRS), tmp_path, ",axis=1")
    found = run(compiled, {"x": pixels.transpose(0, 3, 1, 2).copy()})
    assert found["loss"] == pytest.approx(divergences(pixels @ OURS, pixels @ THEIRS, 1).mean(), rel=1e-5)
