"""What a run leaves out changes none of its results, and stays in where it would."""

import numpy as np
import onnx
import pytest
from decoders import decoder
from folders import picture_folder
from published import ROWS, WEIGHTS, model_folder
from support import normal, parse

from onnx_autodiff import evaluate, export, train
from onnx_autodiff.passes import stages
from onnx_autodiff.passes.specialise import used_rows
from onnx_autodiff.runtime.data import features
from onnx_autodiff.runtime.data.token_columns import TokenColumns
from onnx_autodiff.runtime.engine.ort import Session
from onnx_autodiff.runtime.step.trainer import Trainer
from onnx_autodiff.runtime.train.launch import Launcher

QUIET = {"quiet": True, "threads": 1, "batch_size": 4, "epochs": 3}
TEXTS = {key: [row[key] for row in ROWS] for key in ROWS[0]}
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fed(monkeypatch):
    """The shape of each array of each step, and of the trainer's state."""
    seen, step = [], Trainer.step

    def spy(trainer, batch):
        seen.append({name: np.shape(x) for name, x in (dict(trainer.state) | dict(batch)).items()})
        return step(trainer, batch)

    monkeypatch.setattr(Trainer, "step", spy)
    return seen


def weights_of(path):
    return {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}


def assert_same_weights(first, second):
    for name, wanted in weights_of(second).items():
        np.testing.assert_allclose(weights_of(first)[name], wanted, rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("flags", "is_cut"),
    [
        ({"optimizer": "adamw,lr=0.01,weight_decay=0.5"}, True),
        ({"optimizer": "adamw,lr=0.01,weight_decay=0.5", "accumulate": 4, "lr_scale": "table=3"}, True),
        ({"optimizer": "sgd,lr=0.1,momentum=0.9"}, True),
        ({"optimizer": "sgd,lr=0.1,weight_decay=0.5"}, False),
        ({"optimizer": "lamb"}, False),
    ],
    ids=lambda x: x["optimizer"] if isinstance(x, dict) else "",
)
def test_a_table_cut_to_the_used_rows_ends_with_the_same_weights(flags, is_cut, fed, monkeypatch):
    folder = model_folder("classifier")
    train(folder, data=TEXTS, output="cut.onnx", strict=True, **QUIET | flags)
    assert (fed[0]["table"][0] < len(WEIGHTS["table"])) == is_cut
    monkeypatch.setattr(used_rows, "_FEWEST_ROWS", 10**6)
    train(folder, data=TEXTS, output="whole.onnx", no_check=True, **QUIET | flags)
    assert_same_weights("cut.onnx", "whole.onnx")


def test_a_cut_table_resumes_to_the_same_bytes_and_its_checkpoint_is_whole(tmp_path):
    folder, flags = (
        model_folder("classifier"),
        QUIET | {"optimizer": "adamw,weight_decay=0.5", "no_check": True},
    )
    train(folder, data=TEXTS, output="unbroken.onnx", **flags)
    for epochs in 1, 3:
        train(
            folder,
            data=TEXTS,
            output="resumed.onnx",
            checkpoint="run",
            resume=True,
            **flags | {"epochs": epochs},
        )
    export(folder, state="run", output="exported.onnx")
    assert len({(tmp_path / f"{x}.onnx").read_bytes() for x in ("unbroken", "resumed", "exported")}) == 1


def test_a_table_that_is_also_the_head_stays_whole(fed):
    train(
        model_folder("decoder", tie_word_embeddings=True), data={"text": TEXTS["text"]}, output="t/", **QUIET
    )
    assert fed[0]["table"] == WEIGHTS["table"].shape


@pytest.fixture
def pictures_run(monkeypatch):
    """How many pictures went through a session of their own."""
    counts, run = [], Session.run

    def spy(session, feeds):
        counts.append(len(feeds["pixel_values"]) if "pixel_values" in session.inputs else 0)
        return run(session, feeds)

    monkeypatch.setattr(Session, "run", spy)
    return counts


@pytest.mark.parametrize(("limit", "passes"), [("", 1), ("IN_MEMORY_BYTES", 1), ("MOST_BYTES", 3)])
def test_frozen_layers_see_each_picture_once(limit, passes, pictures_run, fed, tmp_path, monkeypatch):
    folder, flags = (
        model_folder("vision"),
        QUIET | {"data": picture_folder(tmp_path / "photos"), "no_check": True},
    )
    if limit:
        monkeypatch.setattr(features, limit, 0)
    cached = train(folder, output="cached.onnx", freeze="kernels", **flags)
    assert sum(pictures_run) // 12 == passes
    assert "pixel_values" not in fed[0]
    monkeypatch.setattr("onnx_autodiff.passes.stages.split_frozen_prefix", lambda *_: None)
    assert cached.losses == pytest.approx(
        train(folder, output="plain.onnx", freeze="kernels", **flags).losses
    )
    assert_same_weights("cached.onnx", "plain.onnx")


def test_a_head_on_frozen_texts_validates_as_it_evaluates(fed):
    result = train(
        model_folder("classifier"), data=TEXTS, validate=TEXTS, output="t/", wrt="head", strict=True, **QUIET
    )
    assert "input_ids" not in fed[0]
    assert result.validation[-1]["loss"] == pytest.approx(
        evaluate("t", data=TEXTS, quiet=True)["loss"], rel=1e-5
    )


def test_augmented_pictures_are_not_cached(fed, tmp_path):
    data = picture_folder(tmp_path / "photos")
    train(
        model_folder("vision"),
        data=data,
        output="t/",
        freeze="kernels",
        augment="flip",
        no_check=True,
        **QUIET,
    )
    assert "pixel_values" in fed[0]


@pytest.mark.parametrize(
    ("middle", "is_cached"),
    [
        ("h = Softmax<axis=1>(m)", True),
        ("h = Softmax<axis=0>(m)", False),
        ("mean = ReduceMean(m, first)  h = Sub(m, mean)", False),
        ("h = CumSum(m, zero)", False),
        ("sizes = Shape(m)  size = Gather(sizes, zero)  real = Cast<to=1>(size)  h = Div(m, real)", False),
        ("noise = RandomUniformLike(x)  noisy = Add(x, noise)  h = MatMul(noisy, w)", False),
    ],
)
def test_a_prefix_that_mixes_examples_or_draws_numbers_is_not_cached(middle, is_cached, fed):
    model = parse(f"""g (float[N, 3] x) => (float[N, 2] y) {{
        zero = Constant<value_int=0>()  first = Constant<value_ints=[0]>()  m = MatMul(x, w)  {middle}
        y = MatMul(h, v) }}""")
    weights = {"w": normal(3, 4), "v": normal(4, 2)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.save(model, "model.onnx")
    train("model.onnx", data={"x": normal(8, 3), "labels": normal(8, 2)}, output="t.onnx", wrt="v", **QUIET)
    assert ("x" not in fed[0]) == is_cached


def padded_arrays(width=12):
    mask = np.arange(width) < np.array([3, 5, 4, 6, 2, 5, 3, 4])[:, None]
    ids = np.random.default_rng(0).integers(1, 40, mask.shape)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


@pytest.mark.parametrize(("kind", "is_trimmed"), [("classifier", True), ("last_token", False)])
def test_arrays_lose_their_padding_where_that_changes_no_result(kind, is_trimmed, fed, monkeypatch):
    file, data = model_folder(kind) / "onnx" / "model.onnx", padded_arrays() | {"labels": np.arange(8) % 3}
    trimmed = train(file, data=data, output="trimmed.onnx", strict=True, **QUIET)
    assert (max(x["input_ids"][1] for x in fed) <= 6) == is_trimmed
    monkeypatch.setattr("onnx_autodiff.runtime.jobs.shortcuts.without_padding", lambda data, *_: data)
    assert trimmed.losses == pytest.approx(
        train(file, data=data, output="wide.onnx", no_check=True, **QUIET).losses, rel=1e-4
    )


def test_a_label_on_padding_keeps_its_column(fed):
    onnx.save(decoder(), "model.onnx")
    data = padded_arrays()
    labels = np.where(data["attention_mask"], data["input_ids"], -100)
    labels[3, 9] = 7
    loss = "cross-entropy,of=logits,shift"
    train(
        "model.onnx",
        data=data | {"labels": labels},
        output="t.onnx",
        loss=loss,
        **QUIET | {"batch_size": 8},
        lora="r=2",
        no_check=True,
    )
    assert {x["input_ids"] for x in fed} == {(8, 10)}


def test_reading_ahead_on_a_second_thread_changes_nothing(tmp_path):
    folder, data = model_folder("vision"), picture_folder(tmp_path / "photos")
    flags = QUIET | {"data": data, "output": "t/", "augment": "flip,crop", "no_check": True, "batch_size": 5}
    assert train(folder, **flags | {"threads": 2}).losses == pytest.approx(
        train(folder, **flags).losses, rel=1e-5
    )


@pytest.mark.parametrize("prefix", ["lm/", "decoder_"])
def test_a_decoder_whose_names_all_have_a_prefix(prefix):
    folder, data = model_folder("decoder"), {"text": TEXTS["text"]}
    plain = train(folder, data=data, output="t/", no_check=True, **QUIET)
    onnx.save(onnx.compose.add_prefix(onnx.load(file := folder / "onnx" / "model.onnx"), prefix), file)
    assert train(folder, data=data, output="t/", strict=True, **QUIET).losses == pytest.approx(plain.losses)


@pytest.mark.parametrize(("tokens", "softmaxes"), [(9, 1), (64, 2)])
def test_attention_is_recomputed_for_long_rows_of_arrays(tokens, softmaxes, monkeypatch):
    counts, session = [], Launcher.session

    def spy(launcher, model):
        counts.append(sum(x.op_type == "Softmax" for x in model.graph))
        return session(launcher, model)

    monkeypatch.setattr(Launcher, "session", spy)
    onnx.save(decoder(), "model.onnx")
    ids = np.random.default_rng(0).integers(0, 50, (4, tokens))
    data = {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids}
    train("model.onnx", data=data, output="tuned.onnx", loss="cross-entropy,of=logits,shift", **QUIET)
    assert counts[-1] == softmaxes


def test_one_text_s_mask_does_not_trim_another_text_of_the_same_width(fed):
    source = parse("""g (int64[N, T] input_ids, int64[N, T] attention_mask, int64[N, T] other_ids)
        => (float[N, 3] logits) { time = Constant<value_ints=[1]>()  last = Constant<value_ints=[2]>()
        e = Gather(table, input_ids)  real = Cast<to=1>(attention_mask)  column = Unsqueeze(real, last)
        kept = Mul(e, column)  other = Gather(table, other_ids)  both = Add(kept, other)
        logits = ReduceSum<keepdims=0>(both, time) }""")
    table = normal(50, 3) * (np.arange(50) > 0)[:, None]
    source.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(source, "model.onnx")
    mask, other = (np.arange(16) < np.array(x)[:, None] for x in ([3, 3, 3, 5], [2, 2, 2, 12]))
    data = {"input_ids": mask * 7, "attention_mask": mask * 1, "other_ids": other * 9, "labels": [0, 1, 2, 0]}
    train("model.onnx", data={name: np.array(x) for name, x in data.items()}, output="t.onnx", **QUIET)
    assert min(x["other_ids"][1] for x in fed) >= 12


@pytest.mark.parametrize("lengths", [(10, 12), (12, 10)])
def test_the_check_s_few_tokens_include_padding(lengths):
    mask = (np.arange(12) < np.array(lengths)[:, None]) * 1
    short = TokenColumns("mask", ["mask"], {}, is_one_sequence=True).shortened({"mask": mask})["mask"]
    assert sorted(short.sum(1)) == [7, 8]


def test_a_decoder_with_capped_logits_skips_tokens_too(monkeypatch):
    folder, data = model_folder("decoder"), {"text": TEXTS["text"]}
    model = onnx.load(file := folder / "onnx" / "model.onnx")
    model.graph.node[-1].output[0] = "raw"
    capping = "cap = Constant<value_float=30.0>()  a = Div(raw, cap)  b = Tanh(a)  logits = Mul(b, cap)"
    model.graph.node.extend(parse(f"g () => () {{ {capping} }}").graph.node)
    onnx.save(model, file)
    skipped, skip = [], stages.skip_tokens
    monkeypatch.setattr(stages, "skip_tokens", lambda *given: skipped.append(skip(*given)) or skipped[-1])
    short = train(folder, data=data, output="t/", lora="rank=2", strict=True, **QUIET)
    assert any(x is not None for x in skipped)
    monkeypatch.setattr(stages, "skip_tokens", lambda *_: None)
    whole = train(folder, data=data, output="t/", lora="rank=2", no_check=True, **QUIET)
    assert short.losses == pytest.approx(whole.losses, rel=1e-4)


def test_a_frozen_encoder_s_pooled_features_are_cached(fed):
    folder, data = model_folder("classifier"), {"text": TEXTS["text"], "label": TEXTS["label"]}
    train(folder, data=data, output="t/", wrt=["head", "bias"], strict=True, **QUIET)
    assert not any("input_ids" in x for x in fed)


def test_dropout_in_training_mode_is_not_taken_for_an_effect_of_padding():
    model = onnx.load(file := (folder := model_folder("classifier")) / "onnx" / "model.onnx")
    model.graph.node[-1].output[0] = "raw"
    dropout = """ratio = Constant<value_float=0.5>()  on = Constant<value=bool {1}>()
        logits = Dropout(raw, ratio, on)"""
    model.graph.node.extend(parse(f"g () => () {{ {dropout} }}").graph.node)
    onnx.save(model, file)
    result = train(folder, data=TEXTS, output="t/", no_check=True, **QUIET)
    assert not [x for x in result.warnings if "Padding" in x]
