"""Keeping config.json true of a tuned model. Each function returns the keys to change."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.hub.layout import nested

_JS_CONFIG, _JS_DATA = "transformers.js_config", "use_external_data_format"
_TASK = re.compile(r"(For[A-Z]|LMHead|EncoderModel|Model).*")  # What follows the family in a class's name.


def label_changes(config: Mapping[str, Any], labels: Sequence[str], model: ir.Model) -> dict[str, Any]:
    """The names of the classes and, where the head is new, the task. A single label means regression."""
    changes: dict[str, Any] = {
        "id2label": {str(index): label for index, label in enumerate(labels)},
        "label2id": {label: index for index, label in enumerate(labels)},
    }
    changes |= {key: len(labels) for key in ("num_labels", "_num_labels", "num_classes") if key in config}
    if "label_names" in config:  # timm's, as is num_classes.
        changes["label_names"] = list(labels)
    stated = config.get("architectures")
    tuned = [_classifier(str(name), model) for name in stated] if isinstance(stated, list) else stated
    if changes["id2label"] != config.get("id2label") or tuned != stated:
        problem = "regression" if len(labels) == 1 else "single_label_classification"
        changes |= {"num_labels": len(labels), "problem_type": problem}
    return changes | ({"architectures": tuned} if tuned != stated else {})


def _classifier(architecture: str, model: ir.Model) -> str:
    """The name of transformers' class for `model`: BertModel becomes BertForSequenceClassification."""
    shape = model.graph.outputs[0].shape
    is_per_token = shape is not None and len(shape) == 3
    if "Classification" in architecture and (is_per_token or "ForToken" not in architecture):
        return architecture
    sees_pictures = any(value.name == "pixel_values" for value in model.graph.inputs)
    kind = "Image" if sees_pictures else "Token" if is_per_token else "Sequence"
    return f"{_TASK.sub('', architecture)}For{kind}Classification"


def data_changes(config: Mapping[str, Any], model_name: str, data_files: int) -> dict[str, Any]:
    """How many files of external data transformers.js is to fetch. A browser cannot find out for itself."""
    stated = nested(config, _JS_CONFIG, _JS_DATA)
    counts = stated if isinstance(stated, dict) else {model_name: stated}
    if (counts.get(model_name, counts.get(model_name.removesuffix(".onnx"))) or 0) == data_files:
        return {}
    others = config[_JS_CONFIG] if isinstance(config.get(_JS_CONFIG), dict) else {}
    return {_JS_CONFIG: others | {_JS_DATA: counts | {model_name: data_files}}}
