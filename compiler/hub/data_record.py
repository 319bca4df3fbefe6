"""What a tuned model remembers of its data. It lies in the model's metadata, so a lone file has it too."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.hub.companions import Companions
from onnx_autodiff.compiler.hub.ownership import FILES_KEY

KEY = "autodiff.data"


@dataclass(frozen=True)
class DataRecord:
    # The names of the classes, in the order of the model's outputs.
    labels: list[str] | None = None
    # The columns of a table of numbers, in the order in which they were fed.
    features: list[str] | None = None
    # The `--max-length` of the run.
    max_length: int | None = None

    @classmethod
    def of(cls, model: ir.Model, companions: Companions) -> DataRecord:
        """Return what `model` records, with any classes renamed as in the config.json written with it."""
        try:
            record = cls.parse(json.loads(model.metadata_props.get(KEY, "{}")))
        except (ValueError, RecursionError) as error:
            raise AutodiffError(f"The model's metadata '{KEY}' is damaged: {error}. Remove it.") from error
        if record.labels and FILES_KEY in model.metadata_props:
            named, own = companions.labels or [], set(record.labels)
            # A name that has moved shows the configuration of another model.
            pairs = zip(named, record.labels, strict=False)
            if len(named) == len(record.labels) and all(new == old or new not in own for new, old in pairs):
                return replace(record, labels=named)
        return record

    @classmethod
    def parse(cls, content: object) -> DataRecord:
        """Keys of later releases are passed over."""
        if not isinstance(content, Mapping):
            raise ValueError("it is not a JSON object")
        labels, features, max_length = map(content.get, ("labels", "features", "max_length"))
        for names in labels, features:
            if names is not None and not (isinstance(names, list) and all(isinstance(x, str) for x in names)):
                raise ValueError("labels and features are lists of text")
        if not isinstance(max_length, int | None):
            raise ValueError("max_length is a whole number")
        return cls(labels, features, max_length)

    @property
    def content(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    def store_in(self, model: ir.Model) -> None:
        model.metadata_props.pop(KEY, None)
        if self.content:
            model.metadata_props[KEY] = json.dumps(self.content)
