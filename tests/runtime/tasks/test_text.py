"""Each job's loss equals what the source gives for its examples one by one, with no padding."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from folders import SENTENCES, write_json
from published import LABELS, ROWS, log_softmax, model_folder, read_table, run_alone, token_ids, write_table

from onnx_autodiff import AutodiffError, evaluate, train

pytestmark = pytest.mark.usefixtures("in_a_folder")
QUICK = {"threads": 1, "no_check": True}


def scores(folder, texts):
    return np.array([run_alone(folder, token_ids(folder, text)) for text in texts])


@pytest.mark.parametrize("kind", ["classifier", "last_token"])
def test_a_classifier_keeps_its_head_and_gets_its_padding_on_the_side_that_it_needs(kind, capsys):
    log_p = log_softmax(scores(model_folder(kind), SENTENCES))
    wanted = -np.mean([row[LABELS.index(x["label"])] for row, x in zip(log_p, ROWS, strict=True)])
    result = train(kind, data=ROWS, output="tuned/", optimizer="sgd,lr=0.1", threads=1, strict=True)
    assert result.losses == [pytest.approx(wanted, rel=1e-5)]
    assert (result.labels, result.optimizer) == (LABELS, "sgd,lr=0.1")
    assert ("padding on the left" in capsys.readouterr().err) == (kind == "last_token")
    assert evaluate("tuned", data=ROWS)["loss"] < wanted


def test_a_model_that_cannot_ignore_padding_gets_a_warning():
    path = model_folder("classifier") / "onnx" / "model.onnx"
    model = onnx.load(path)
    model.graph.node.insert(0, onnx.helper.make_node("Equal", ["input_ids"] * 2, ["attention_mask"]))
    del model.graph.input[1]
    onnx.save(model, path)
    with pytest.warns(UserWarning, match="Padding changes 'logits'"):
        evaluate("classifier", data=ROWS)


@pytest.mark.parametrize("kind", ["encoder", "classifier", "decoder"])
def test_other_labels_get_a_new_head_with_rates_of_its_own(kind, capsys):
    names = {"card": "10", "rate": "9", "age": "=NA"}
    rows = [row | {"label": names[row["label"]]} for row in ROWS]
    result = train(model_folder(kind), data=rows, output="tuned/", epochs=60, **QUICK)
    said = capsys.readouterr().err
    assert "A new head for 3 classes" in said
    assert "lr=0.04 for the new head, a warm-up over 6 updates, a linear schedule" in said
    assert (result.optimizer, result.labels) == ("adamw,lr=0.0002", ["9", "10", "=NA"])
    assert json.loads(Path("tuned/config.json").read_text())["label2id"] == {"9": 0, "10": 1, "=NA": 2}
    assert [result.labels[x] for x in scores("tuned", SENTENCES).argmax(1)] == [row["label"] for row in rows]


def test_numbered_labels_fit_a_head_whose_classes_have_no_names():
    folder = model_folder("classifier", id2label={i: f"LABEL_{i}" for i in range(3)})
    numbered = [row | {"label": LABELS.index(row["label"])} for row in ROWS]
    assert evaluate(folder, data=numbered) == evaluate(model_folder("classifier", "named"), data=ROWS)


def test_a_score_is_regressed():
    data = {"text": SENTENCES, "score": [0.5, 4, 2, 3, 1, 5]}
    train(model_folder("encoder"), data=data, output="tuned/", optimizer="adamw,lr=0.05", epochs=80, **QUICK)
    found, predicted = evaluate("tuned", data=data), scores("tuned", SENTENCES)[:, 0]
    assert found["loss"] == pytest.approx(np.mean((predicted - data["score"]) ** 2), abs=1e-6)
    assert found["spearman"] == pytest.approx(1)


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_anchors_meet_every_positive_and_negative_of_their_batch(pooling):
    folder = model_folder("encoder")
    if pooling == "cls":
        write_json(folder / "1_Pooling" / "config.json", pooling_mode_cls_token=True)
    states = [run_alone(folder, token_ids(folder, text)) for text in SENTENCES]
    vectors = np.array([x.mean(0) if pooling == "mean" else x[0] for x in states])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = vectors[:2] @ vectors[2:].T
    data = {"anchor": SENTENCES[:2], "positive": SENTENCES[2:4], "negative": SENTENCES[4:]}
    wanted = -np.diag(log_softmax(cosines / 0.05)).mean()
    assert train(folder, data=data, output="tuned/", **QUICK).losses == [pytest.approx(wanted, rel=1e-4)]
    found = evaluate(folder, data=data, predictions="nearest.csv")
    assert found["accuracy"] == np.mean(cosines.argmax(1) == [0, 1])
    assert [int(row["prediction"]) for row in read_table("nearest.csv")] == list(cosines.argmax(1) % 2 + 1)


def test_completions_count_their_own_tokens_and_the_end():
    folder, pairs = model_folder("decoder"), [(row["text"], f" {row['label']}") for row in ROWS]
    losses = []
    for prompt, completion in pairs:
        ids, asked = [*token_ids(folder, prompt + completion), 0], len(token_ids(folder, prompt))
        log_p = log_softmax(run_alone(folder, ids))
        losses.append([-log_p[place - 1, ids[place]] for place in range(asked, len(ids))])
    data = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    wanted = np.concatenate(losses).mean()
    assert train(folder, data=data, output="tuned/", threads=1, strict=True).losses == [pytest.approx(wanted)]
    found = evaluate(folder, data=data, batch_size=4, predictions="answers.csv")
    assert (found["loss"], found["perplexity"]) == pytest.approx((wanted, np.exp(wanted)), rel=1e-5)
    each = [float(row["perplexity"]) for row in read_table("answers.csv")]
    assert each == pytest.approx([np.exp(np.mean(x)) for x in losses], rel=1e-4)


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_configuration_keeps_the_embeddings_tied(is_tied):
    chats = [
        {"messages": [{"role": "user", "content": x}, {"role": "assistant", "content": "yes"}]}
        for x in SENTENCES
    ]
    train(model_folder("decoder", tie_word_embeddings=is_tied), data=chats, output="tuned.onnx", **QUICK)
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load("tuned.onnx").graph.initializer}
    assert np.array_equal(weights["table"], weights["words"].T) == is_tied


def test_long_texts_are_cut_and_counted(capsys):
    evaluate(model_folder("classifier"), data=ROWS, max_length=9)
    assert "3 texts of 'data' cut to 9 tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "data", "flags", "message"),
    [
        ("masked", {"text": SENTENCES}, {}, "no causal language model"),
        ("classifier", {"text": SENTENCES}, {}, "--column"),
        ("classifier", {"anchor": SENTENCES, "positive": SENTENCES}, {}, "need embeddings"),
        ("encoder", {"anchor": SENTENCES, "positive": SENTENCES}, {"batch_size": 1}, "A batch has one pair"),
        ("encoder", ROWS, {"lr": 0.1}, 'optimizer="adamw,lr=.* warm-up'),
        ("encoder", ROWS[:2], {}, "Every example .* has the label 'card'"),
        ("encoder", {"text": SENTENCES[:2], "label": [0.5, 2]}, {}, "--column score=NAME"),
        ("encoder", ROWS, {"new_head": 5}, "asks for 5 classes, and .* has 3"),
        ("encoder", ROWS, {"loss": "mse"}, "in a form that this data cannot give"),
        ("encoder", ROWS, {"augment": "flip"}, "--augment is for pictures"),
        (
            "encoder",
            ROWS,
            {"validate": [ROWS[0] | {"label": "Card"}]},
            "'Card' in row 1 .* Did you mean 'card'",
        ),
        ("encoder", ROWS, {"validate": 0.5, "metric": "spearman"}, "measures 'loss', 'accuracy', 'f1'"),
        ("decoder", {"prompt": SENTENCES, "completion": SENTENCES}, {"max_length": 3}, "nothing to predict"),
    ],
)
def test_refusals(kind, data, flags, message):
    with pytest.raises(AutodiffError, match=message):
        train(model_folder(kind), data=data, output="tuned/", **flags, **QUICK)
    assert not Path("tuned").exists()


def test_a_model_without_a_head_cannot_be_evaluated_on_labels():
    with pytest.raises(AutodiffError, match="no head that gives classes"):
        evaluate(model_folder("encoder"), data=write_table("data.csv", ROWS))


def test_a_foreign_tokenizer_is_noticed():
    path = model_folder("classifier") / "onnx" / "model.onnx"
    model = onnx.load(path)
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.ones((20, 8), np.float32), "table"))
    onnx.save(model, path)
    with pytest.raises(AutodiffError, match="'table' has 20 entries"):
        evaluate("classifier", data=ROWS)


def test_one_pair_measures_nothing():
    folder, pairs = model_folder("encoder"), {"anchor": SENTENCES[:3], "positive": SENTENCES[3:]}
    with pytest.raises(AutodiffError, match="A batch has one pair"):
        evaluate(folder, data=pairs, batch_size=1)
    with pytest.warns(UserWarning, match="Validation has one pair"):
        train(folder, data=pairs, validate=0.1, output="tuned/", **QUICK)


@pytest.mark.parametrize(
    ("column", "answers", "cure"),
    [
        ("label", [0, 1, 2], "write those names"),
        ("label", ["rate", "card", "Age"], "no class 'Age', as in row 3"),
        ("score", [1, 2, 3], "--column label=NAME"),
    ],
)
def test_replacing_a_head_that_the_data_seems_meant_for_is_warned_of(column, answers, cure):
    data = {"text": SENTENCES, column: answers * 2}
    with pytest.warns(UserWarning, match=f"trained head is replaced.*{cure}"):
        train(model_folder("classifier"), data=data, output="tuned/", **QUICK)


def test_a_head_for_scores_is_replaced_with_a_warning_unless_that_is_asked_for():
    train(model_folder("encoder"), data={"text": SENTENCES, "score": [0, 1] * 3}, output="scorer/", **QUICK)
    flags = {"data": {"text": SENTENCES, "label": [0.0, 1.0] * 3}, "output": "tuned/", **QUICK}
    with pytest.warns(UserWarning, match="It gives one score.*--column score=NAME"):
        train("scorer", **flags)
    assert train("scorer", new_head=2, **flags).warnings == []


def test_an_unused_column_of_text_is_a_warning():
    rows = [{"question": row["text"], "answer": "Yes", "label": row["label"]} for row in ROWS]
    with pytest.warns(UserWarning, match="--column text_pair=answer"):
        evaluate(model_folder("classifier"), data=rows, quiet=True)
