"""The pages of the manual, and their blocks, code spans, links and anchors."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    line: int
    # The file that holds this text, from a fence such as ```text title=loss.onnx.
    title: str | None


@dataclass(frozen=True)
class Page:
    path: Path

    def __str__(self):
        return self.path.relative_to(ROOT).as_posix()

    @cached_property
    def _tokens(self):
        return MarkdownIt().enable("table").parse(self.path.read_text(encoding="utf-8"))

    def _inline(self, *kinds):
        return [part for token in self._tokens for part in token.children or () if part.type in kinds]

    @property
    def blocks(self):
        found = []
        for token in self._tokens:
            if token.type in ("fence", "code_block"):
                language, _, title = token.info.partition(" title=")
                found.append(Block(language, token.content, token.map[0] + 1, title or None))
        return found

    @property
    def spans(self):
        return [part.content for part in self._inline("code_inline")]

    @property
    def links(self):
        return [part.attrs.get("href") or part.attrs["src"] for part in self._inline("link_open", "image")]

    @property
    def anchors(self):
        """The headings, as GitHub spells them in a link."""
        headings = [
            self._tokens[i + 1] for i, token in enumerate(self._tokens) if token.type == "heading_open"
        ]
        texts = ["".join(part.content for part in heading.children) for heading in headings]
        return [re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in texts]


PAGES = [
    Page(path)
    for pattern in ("README.md", "docs/**/*.md", "examples/*.md", "fixtures/*.md")
    for path in sorted(ROOT.glob(pattern))
]
