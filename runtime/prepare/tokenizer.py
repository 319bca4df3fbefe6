"""Texts, completions and conversations as token ids."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.hub.companions import Companions
from onnx_autodiff.runtime.prepare.chat import BadConversation, ChatTemplate, Span, checked_turns
from onnx_autodiff.runtime.prepare.length_limit import length_limit
from onnx_autodiff.runtime.prepare.tokenizer_files import read_tokenizer
from onnx_autodiff.runtime.prepare.tokens import BadExample, Encoded

MAX_CHARACTERS = 1_000_000  # Of one text, or of one conversation as its template writes it.

# The library keeps about 100 bytes a token, so it gets few long texts at a time.
_CHUNK_CHARACTERS = 200_000


class Tokenizer:
    """Each method takes a list of examples and returns them encoded, cut to `limit` and not padded."""

    def __init__(self, companions: Companions, max_length: int | None = None) -> None:
        self._companions = companions
        files = read_tokenizer(companions)
        self._backend: Any = files.backend
        self._special_tokens = files.special_tokens
        self._cuts_left = files.settings.get("truncation_side") == "left"
        self._has_types = companions.config.get("type_vocab_size") != 1
        self.limit = length_limit(companions, files.settings, max_length)
        self.vocabulary_size: int = self._backend.get_vocab_size()
        self.eos_id = self._special_id("eos")
        pad_id = self._special_id("pad")
        self.pad_id = (self.eos_id or 0) if pad_id is None else pad_id

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode([int(token) for token in ids], skip_special_tokens=False))

    def token(self, number: int) -> str | None:
        found = self._backend.id_to_token(number)
        return None if found is None else str(found)

    def texts(self, texts: Sequence[str], pairs: Sequence[str] | None = None) -> list[Encoded]:
        """Return each text or pair with its special tokens, cut as transformers' `truncation=True` cuts."""
        _check(texts, "text")
        _check(pairs or (), "second text")
        room = self._room(self._backend.num_special_tokens_to_add(pairs is not None))
        inputs = texts if pairs is None else list(zip(texts, pairs, strict=True))
        results = []
        for encoding in self._encode(inputs, special_tokens=True):
            ids, types = encoding.ids, encoding.type_ids
            if was_cut := len(ids) > self.limit:
                kept = self._longest_first(encoding.sequence_ids, room)
                ids, types = [ids[i] for i in kept], [types[i] for i in kept]
            results.append(Encoded(ids, types if self._has_types and any(types) else None, None, was_cut))
        return results

    def documents(self, texts: Sequence[str]) -> list[Encoded]:
        """Return each text followed by an end-of-sequence token. Every token counts."""
        _check(texts, "text")
        return [self._framed(encoding.ids, None) for encoding in self._encode(texts)]

    def completions(self, prompts: Sequence[str], completions: Sequence[str]) -> list[Encoded]:
        """Return each prompt and completion as one text. The completion and its end token count."""
        _check(prompts, "prompt")
        _check(completions, "completion")
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        return [
            self._framed(encoding.ids, self._within(encoding, text, [(len(prompt), len(text))]))
            for prompt, text, encoding in zip(prompts, texts, self._encode(texts, offsets=True), strict=True)
        ]

    def chats(self, conversations: Sequence[object]) -> list[Encoded]:
        """Return each conversation as its template writes it. The assistant's turns count."""
        template, texts, spans = self._chat_template, [], []
        for index, conversation in enumerate(conversations):
            try:
                turns = checked_turns(conversation)
                texts.append(template.render(turns))
                _check(texts[-1:], "conversation", index)
                spans.append(template.assistant_spans(turns, texts[-1]))
            except BadConversation as error:
                raise BadExample(index, str(error)) from error
        return [
            self._cut([], encoding.ids, self._within(encoding, text, its_spans))
            for text, its_spans, encoding in zip(texts, spans, self._encode(texts, offsets=True), strict=True)
        ]

    @cached_property
    def _chat_template(self) -> ChatTemplate:
        return ChatTemplate(self._companions, self._special_tokens)

    @cached_property
    def _added_ids(self) -> set[int]:
        return set(self._backend.get_added_tokens_decoder())

    @cached_property
    def _leading_ids(self) -> list[int]:
        """The special tokens that go before any text, such as a beginning-of-sequence token."""
        encoding = self._backend.encode("a")
        return list(encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)])

    def _special_id(self, name: str) -> int | None:
        """Return the id of the tokenizer's "eos" or "pad" token, or else the one that the model declares."""
        token = self._special_tokens.get(f"{name}_token")
        if token and (found := self._backend.token_to_id(token)) is not None:
            return int(found)
        for config in self._companions.config, self._companions.json("genai_config.json").get("model", {}):
            declared = config.get(f"{name}_token_id")
            declared = declared[0] if declared and isinstance(declared, list) else declared
            if isinstance(declared, int) and declared >= 0:
                return declared
        return None

    def _room(self, special_tokens: int) -> int:
        if self.limit <= special_tokens:
            raise AutodiffError(
                f"A length of {self.limit} leaves no room for text beside the special tokens. "
                f"Pass a --max-length above {special_tokens}."
            )
        return self.limit - special_tokens

    def _encode(
        self, inputs: Sequence[Any], *, special_tokens: bool = False, offsets: bool = False
    ) -> Iterator[Any]:
        encode = self._backend.encode_batch if offsets else self._backend.encode_batch_fast
        start = characters = 0
        for stop, item in enumerate(inputs, 1):
            characters += len(item) if isinstance(item, str) else sum(map(len, item))
            if characters > _CHUNK_CHARACTERS or stop == len(inputs):
                with _one_thread():
                    encodings = encode(list(inputs[start:stop]), add_special_tokens=special_tokens)
                yield from encodings
                start, characters = stop, 0

    def _longest_first(self, sequence_ids: list[int | None], room: int) -> list[int]:
        """Return the positions that stay when the longer text of a pair is cut first.

        The library's own truncation also builds every pair of the pieces that it cuts off, in quadratic time.
        """
        special, first, second = ([i for i, s in enumerate(sequence_ids) if s == own] for own in (None, 0, 1))
        shorter, longer = sorted([first, second], key=len)
        share = min(len(shorter), room // 2)
        for positions, count in (shorter, share), (longer, room - share):
            special += positions[len(positions) - count :] if self._cuts_left else positions[:count]
        return sorted(special)

    def _within(self, encoding: Any, text: str, spans: list[Span]) -> list[bool]:
        """Return which tokens hold a character of a span."""
        offsets, ids = encoding.offsets, encoding.ids
        counted = [False] * len(ids)
        for start, stop in spans:
            for position in range(bisect_right(offsets, start, key=lambda pair: pair[1]), len(ids)):
                left, right = offsets[position]
                if left >= stop and right > stop:
                    break
                # An added token may swallow the spaces beside it, which do not make it part of the span.
                straddles = (left < start or right > stop) and ids[position] in self._added_ids
                counted[position] |= not (straddles and text[max(left, start) : min(right, stop)].isspace())
        return counted

    def _framed(self, ids: list[int], counted: list[bool] | None) -> Encoded:
        """Return the tokens between the leading special ones and one end-of-sequence token."""
        if self.eos_id is None:
            raise AutodiffError(
                f"Generating text needs an end-of-sequence token, and the files in {self._companions.folder} "
                "name none. Set eos_token in tokenizer_config.json, or name another folder with --processor."
            )
        if ids[-1:] != [self.eos_id] or (counted and not counted[-1]):
            ids, counted = [*ids, self.eos_id], None if counted is None else [*counted, True]
        return self._cut(self._leading_ids, ids, counted)

    def _cut(self, leading: list[int], ids: list[int], counted: list[bool] | None) -> Encoded:
        room = self._room(len(leading))
        kept = slice(-room, None) if self._cuts_left else slice(room)
        if counted is not None:
            counted = [False] * len(leading) + counted[kept]
        return Encoded(leading + ids[kept], None, counted, len(ids) > room)


def _check(texts: Sequence[object], noun: str, first: int = 0) -> None:
    for index, text in enumerate(texts, first):
        if not isinstance(text, str):
            raise BadExample(index, f"the {noun} is {'missing' if text is None else 'not a string'}.")
        if len(text) > MAX_CHARACTERS:
            raise BadExample(
                index,
                f"the {noun} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Split it.",
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadExample(
                index, f"the {noun} holds {text[error.start]!a}, which is half a character."
            ) from error


@contextmanager
def _one_thread() -> Iterator[None]:
    """The library would start a thread a core, whatever --threads says, and warn at the next fork."""
    name = "TOKENIZERS_PARALLELISM"
    if name in os.environ:
        yield
        return
    os.environ[name] = "false"
    try:
        yield
    finally:
        os.environ.pop(name, None)
