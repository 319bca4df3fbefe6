"""With a teacher, data needs no labels. Each loss equals what both models give one example at a time."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from folders import SENTENCES, picture_folder
from published import LABELS, ROWS, log_softmax, model_folder, run_alone, token_ids
from support import normal, parse

from onnx_autodiff import AutodiffError, evaluate, train

pytestmark = pytest.mark.usefixtures("in_a_folder")
QUICK = {"output": "tuned.onnx", "threads": 1, "no_check": True, "quiet": True}
X = normal(10, 2)


def with_teacher(kind):
    """Return a model's folder. The one called `teacher` has other weights."""
    path = model_folder(kind, "teacher") / "onnx" / "model.onnx"
    model = onnx.load(path)
    for weight in model.graph.initializer:
        weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) / 2, weight.name))
    onnx.save(model, path)
    return model_folder(kind)


def outputs(folder, end=()):
    rows = [run_alone(folder, [*token_ids(folder, text), *end]) for text in SENTENCES]
    return np.concatenate([np.atleast_2d(x) for x in rows])


def divergence(student, teacher):
    log_q, log_p = log_softmax(student), log_softmax(teacher)
    return np.mean(np.sum(np.exp(log_p) * (log_p - log_q), -1))


@pytest.mark.parametrize("kind", ["encoder", "classifier", "masked"])
def test_text_alone_learns_from_the_teacher_and_padding_does_not_count(kind):
    data = {"text": SENTENCES}
    result = train(with_teacher(kind), data=data, validate=data, teacher="teacher", **QUICK)
    ours, theirs = outputs(kind), outputs("teacher")
    wanted = np.mean((ours - theirs) ** 2) if kind == "encoder" else divergence(ours, theirs)
    assert result.losses == [pytest.approx(wanted, rel=1e-4)]
    assert result.validation[0] == {"epoch": 0, "loss": pytest.approx(wanted, rel=1e-4)}
    assert (result.labels, result.optimizer) == (None, "adamw,lr=8e-05")


def test_a_given_mask_stays():
    flags = {"model": with_teacher("encoder"), "data": {"text": SENTENCES}}
    masked, whole = (evaluate(**flags, teacher=x)["loss"] for x in ("teacher", "teacher,mask=none"))
    assert masked != pytest.approx(whole)


def test_two_sentences_are_a_pair_for_a_classifier():
    folder, first, second = with_teacher("classifier"), SENTENCES[:3], SENTENCES[3:]
    pairs = evaluate(folder, data={"sentence1": first, "sentence2": second}, teacher="teacher")
    assert pairs == evaluate(folder, data={"text": first, "text_pair": second}, teacher="teacher")
    assert pairs != evaluate(folder, data={"text": first}, teacher="teacher")


@pytest.mark.parametrize(
    ("kind", "data", "end"), [("classifier", ROWS, []), ("decoder", {"text": SENTENCES}, [0])]
)
def test_a_job_keeps_its_loss_and_metrics_beside_the_teacher_s_term(kind, data, end):
    alone = evaluate(with_teacher(kind), data=data)
    found = evaluate(kind, data=data, teacher="teacher")
    term = divergence(outputs(kind, end), outputs("teacher", end))
    assert found == alone | {"loss": pytest.approx(alone["loss"] + term, rel=1e-4)}


def test_a_column_that_could_be_the_labels_is_not_passed_over():
    with pytest.raises(AutodiffError, match="--column"):
        evaluate(with_teacher("classifier"), data={"text": ["a"], "team": ["card"]}, teacher="teacher")


@pytest.mark.parametrize("data", [{"x": X}, {"a": X[:, 0], "b": X[:, 1]}], ids=["arrays", "table"])
def test_numbers_need_no_target(data):
    for name, seed in ("student.onnx", 0), ("teacher.onnx", 1):
        model = parse("g (float[N, 2] x) => (float[N, 3] y) { y = MatMul(x, w) }")
        model.graph.initializer.append(onnx.numpy_helper.from_array(normal(2, 3, seed=seed), "w"))
        onnx.save(model, name)
    wanted = np.mean((X @ (normal(2, 3) - normal(2, 3, seed=1))) ** 2)
    assert train("student.onnx", data=data, teacher="teacher.onnx", **QUICK).losses == [pytest.approx(wanted)]
    with pytest.raises(AutodiffError, match="would overwrite the input"):
        evaluate("student.onnx", data=data, teacher="teacher.onnx", predictions="teacher.onnx")


def test_pictures_need_no_classes():
    folder, photos, flat = with_teacher("vision"), picture_folder(Path("photos")), Path("flat")
    flat.mkdir()
    for number, file in enumerate(photos.glob("*/*")):
        (flat / f"{number}{file.suffix}").write_bytes(file.read_bytes())
    plain, both = (train(folder, data=photos, teacher=x, **QUICK).losses[0] for x in (None, "teacher"))
    assert both > plain
    assert evaluate(folder, data=flat, teacher="vision")["loss"] == pytest.approx(0, abs=1e-6)
    result = train(folder, data=flat, teacher="teacher", **QUICK)
    assert (result.losses[0] > 0.01, result.labels, result.optimizer) == (True, None, "adamw,lr=0.0001")
    with pytest.raises(AutodiffError, match="only one has a folder for each class"):
        train(folder, data=flat, validate=photos, teacher="teacher", **QUICK)


def test_classes_are_in_the_teacher_s_order():
    student, flags = model_folder("encoder"), {"teacher": model_folder("classifier"), **QUICK}
    assert train(student, data=ROWS, **flags).labels == LABELS != sorted(LABELS)
    assert train(student, data={"text": SENTENCES}, new_head=3, **flags).labels == LABELS
    turned = model_folder("classifier", "turned", id2label=dict(enumerate(LABELS[::-1])))
    with pytest.raises(AutodiffError, match="the teacher has them as 'rate', 'card', 'age'"):
        train(turned, data={"text": SENTENCES}, **flags)


def test_a_teacher_with_another_tokenizer_is_refused():
    with pytest.raises(AutodiffError, match="has another tokenizer"):
        evaluate(model_folder("encoder"), data={"text": SENTENCES}, teacher=model_folder("masked"))
