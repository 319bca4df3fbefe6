import onnx_ir as ir
import pytest
from support import parse

from onnx_autodiff.compiler.hub.config_edits import data_changes, label_changes


def model(name="input_ids", shape="N, 2"):
    return ir.from_proto(
        parse(f"g (float[{shape}] {name}) => (float[{shape}] logits) {{ logits = Neg({name}) }}")
    )


@pytest.mark.parametrize(
    ("source", "tuned", "keywords"),
    [
        ("BertModel", "BertForSequenceClassification", {}),
        ("RoFormerForMaskedLM", "RoFormerForSequenceClassification", {}),
        ("GPT2LMHeadModel", "GPT2ForSequenceClassification", {}),
        ("BertForTokenClassification", "BertForSequenceClassification", {}),
        ("BertForTokenClassification", "BertForTokenClassification", {"shape": "N, T, 2"}),
        ("Dinov2Model", "Dinov2ForImageClassification", {"name": "pixel_values"}),
        ("ASTForAudioClassification", "ASTForAudioClassification", {}),
    ],
)
def test_the_architecture_becomes_a_classifier(source, tuned, keywords):
    config = {"architectures": [source]}
    assert (config | label_changes(config, ["a", "b"], model(**keywords)))["architectures"] == [tuned]


def test_every_count_and_list_of_labels_follows():
    config = {"num_classes": 9, "label_names": [], "_num_labels": 9, "problem_type": "regression"}
    assert config | label_changes(config, ["007", "b"], model()) == {
        "id2label": {"0": "007", "1": "b"},
        "label2id": {"007": 0, "b": 1},
        "label_names": ["007", "b"],
        "problem_type": "single_label_classification",
        **dict.fromkeys(["num_labels", "_num_labels", "num_classes"], 2),
    }


def test_one_label_is_a_regression():
    assert label_changes({}, ["score"], model(shape="N, 1"))["problem_type"] == "regression"


@pytest.mark.parametrize(
    ("stated", "files", "tuned"),
    [
        (None, 0, None),
        (True, 1, True),
        ({"model": 1}, 1, {"model": 1}),
        (None, 1, {"model.onnx": 1}),
        (True, 0, {"model.onnx": 0}),
        ({"model.onnx": 3, "model_q4.onnx": 2}, 1, {"model.onnx": 1, "model_q4.onnx": 2}),
    ],
)
def test_transformers_js_is_told_the_number_of_data_files(stated, files, tuned):
    config = {"transformers.js_config": {"use_external_data_format": stated, "dtype": "fp32"}}
    changed = config | data_changes(config, "model.onnx", files)
    assert changed["transformers.js_config"] == {"use_external_data_format": tuned, "dtype": "fp32"}
