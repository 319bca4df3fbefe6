"""The jobs that a table can describe, and the names under which their columns are found."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Schema:
    """The roles of one job, each with its synonyms. All but `optional` are needed."""

    purpose: str
    synonyms: Mapping[str, str]
    optional: str | None = None

    @property
    def required(self) -> list[str]:
        return [role for role in self.synonyms if role != self.optional]


_FIRST = "sentence1 sentence_a text1 text_a question1"
_SECOND = "sentence2 sentence_b text2 text_b question2"
_TEXT = (
    f"texts sentence utterance query question review tweet comment message content document premise {_FIRST}"
)
_PAIR = f"hypothesis passage {_SECOND}"
_CLASS = "labels category class intent"

SCHEMAS = {
    "classify": Schema(
        "to classify",
        {"text": _TEXT, "text_pair": _PAIR, "label": f"{_CLASS} sentiment topic emotion target gold_label"},
        optional="text_pair",
    ),
    "regress": Schema(
        "to predict a score",
        {"text": _TEXT, "text_pair": _PAIR, "score": "scores similarity similarity_score relevance rating"},
        optional="text_pair",
    ),
    "embed": Schema(
        "to embed",
        {
            "anchor": f"query question {_FIRST}",
            "positive": f"pos answer passage document {_SECOND}",
            "negative": "neg hard_negative",
        },
        optional="negative",
    ),
    "documents": Schema("to learn from plain text", {"text": "texts document content sentence"}),
    "completions": Schema(
        "to complete prompts",
        {"prompt": "instruction question query input", "completion": "response answer output reply"},
    ),
    "chats": Schema("to chat", {"messages": "conversations conversation chat dialogue dialog"}),
    "distil": Schema("to learn from the teacher", {"text": _TEXT, "text_pair": _PAIR}, optional="text_pair"),
}
# For a model that takes numbers. One of the two is needed.
TARGETS = {"label": f"{_CLASS} species", "target": "targets y score outcome"}


def key(name: str) -> str:
    """Return what is left of a name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def is_index(name: str) -> bool:
    """Tell whether a column only numbers or identifies the rows."""
    return bool(re.fullmatch(r"unnamed\d+|indexlevel\d+|index|idx|id|uuid|row(id|number)?", key(name)))


def is_verdict(name: str) -> bool:
    """Tell whether a column is named like one that says how good or how well matched its row is."""
    return _is_among(name, f"label labels gold_label target score {SCHEMAS['regress'].synonyms['score']}")


def is_named_like_text(name: str) -> bool:
    others = "text text_pair context title system system_prompt instruction input answer response negative"
    return _is_among(name, f"{_TEXT} {_PAIR} {others}")


def _is_among(name: str, names: str) -> bool:
    return key(name) in map(key, names.split())
