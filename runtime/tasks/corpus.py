"""A table of text, tokenized row by row into compact stores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.runtime.prepare.tokenizer import Tokenizer
from onnx_autodiff.runtime.prepare.tokens import BadExample, Encoded, TokenStore
from onnx_autodiff.runtime.tables.chunk import Chunk
from onnx_autodiff.runtime.tables.roles import Roles
from onnx_autodiff.runtime.tables.table import Table
from onnx_autodiff.runtime.tasks.labels import Labels

_EMBEDDED = ("anchor", "positive", "negative")


@dataclass(frozen=True)
class Corpus:
    # For messages, with its quotes.
    name: str
    # One, or else those of the anchors, the positives and any negatives.
    stores: list[TokenStore]
    labels: Labels
    scores: Array

    @classmethod
    def read(cls, table: Table, roles: Roles, tokenizer: Tokenizer) -> Corpus:
        columns = roles.columns
        stores = [TokenStore() for _ in range(sum(role in columns for role in _EMBEDDED) or 1)]
        labels, scores = Labels(table.name), [np.zeros(0, np.float32)]
        for chunk in table.rows(list(dict.fromkeys(columns.values()))):
            if "label" in columns:
                labels.extend(chunk.labels(columns["label"]), chunk.numbers)
            if "score" in columns:
                scores.append(chunk.floats([columns["score"]])[:, 0].astype(np.float32))
            try:
                for store, encoded in zip(
                    stores, _encoded(chunk, roles.kind, columns, tokenizer), strict=True
                ):
                    store.extend(encoded)
            except BadExample as error:
                raise AutodiffError(
                    f"Row {chunk.numbers[error.index]:,} of {table.name}: {error.reason}"
                ) from error
        return cls(table.name, stores, labels, np.concatenate(scores))

    @property
    def lengths(self) -> Array:
        """Each example's tokens, in its longest text."""
        return np.asarray(np.maximum.reduce([store.lengths for store in self.stores]))


def _encoded(
    chunk: Chunk, kind: str, columns: Mapping[str, str], tokenizer: Tokenizer
) -> list[list[Encoded]]:
    def texts(role: str) -> list[str]:
        return chunk.texts(columns[role])

    match kind:
        case "embed":
            return [tokenizer.texts(texts(role)) for role in _EMBEDDED if role in columns]
        case "documents":
            return [tokenizer.documents(texts("text"))]
        case "completions":
            return [tokenizer.completions(texts("prompt"), texts("completion"))]
        case "chats":
            return [tokenizer.chats(chunk.messages(columns["messages"]))]
    return [tokenizer.texts(texts("text"), texts("text_pair") if "text_pair" in columns else None)]
