"""A model's chat template: the text of a conversation, and where the assistant's turns lie in it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.extras import require_extra
from onnx_autodiff.compiler.hub.companions import Companions
from onnx_autodiff.compiler.messages import quoted

# The template is rendered twice for each assistant turn, so time grows with the square of their number.
MAX_TURNS = 1_000

Turn = dict[str, Any]
Span = tuple[int, int]

_MARKER = "\ue000content\ue001"  # Private-use characters, which no template trims or looks for.
_REASONING_KEYS = "reasoning_content", "thinking", "reasoning"
_FORM = 'a list of turns such as {"role": "user", "content": "Hello"}'


class BadConversation(AutodiffError):
    """The reason why one conversation cannot be prepared. The caller adds which one it is."""


class ChatTemplate:
    def __init__(self, companions: Companions, special_tokens: Mapping[str, str]) -> None:
        require_extra("data", "jinja2", "A chat template")
        self._special_tokens = special_tokens
        try:
            self._template = _sandbox().from_string(_source(companions))
        except AutodiffError:
            raise
        except Exception as error:  # Jinja also lets Python's own errors through.
            raise AutodiffError(
                f"The chat template in {companions.folder} cannot be read: {error}. "
                "Mend it, or name another folder with --processor."
            ) from error

    def render(self, turns: list[Turn], *, add_generation_prompt: bool = False) -> str:
        context = {"messages": turns, "tools": None, "documents": None, **self._special_tokens}
        try:
            return str(self._template.render(context, add_generation_prompt=add_generation_prompt))
        except Exception as error:
            raise BadConversation(f"the chat template refuses the conversation: {error}") from error

    def assistant_spans(self, turns: list[Turn], whole: str) -> list[Span]:
        """Return the characters of each learned turn in `whole`, the text of the conversation."""
        for turn in turns:
            if isinstance(turn["content"], list) and str(turn["content"]) in whole:
                raise BadConversation(
                    "a turn's content is a list of parts, and the chat template takes text."
                )
        return [self._span(turns, i, whole) for i, turn in enumerate(turns) if _is_learned(turn)]

    def _span(self, turns: list[Turn], index: int, whole: str) -> Span:
        """Return what lies between the turn's generation prompt and the end of the conversation so far.

        That holds where both are prefixes of `whole`. Templates that write a turn differently once others
        follow it are given a marker for its content, to show what they write around it.
        """
        # Templates cannot prompt for a first turn, so a greeting is measured after a made-up question.
        history = turns[:index] or [{"role": "user", "content": "?"}]
        prompt = self.render(history, add_generation_prompt=True)
        so_far = self.render([*history, turns[index]])
        if whole.startswith(so_far) and so_far.startswith(prompt) and len(so_far) > len(prompt):
            return len(prompt), len(so_far)

        marked = turns[index] | {"content": _MARKER}
        before, _, after = self.render([*turns[:index], marked, *turns[index + 1 :]]).partition(_MARKER)
        before_as_last, _, closing = self.render([*history, marked]).partition(_MARKER)
        if not after.startswith(closing):  # Some add an end-of-sequence token after the last turn only.
            closing = closing.removesuffix(self._special_tokens.get("eos_token", ""))
        rest = after[len(closing) :]
        start = _start(whole, prompt, before, before_as_last)
        stop = len(whole) - len(rest)
        if (
            start is None
            or start >= stop
            or not (closing and after.startswith(closing) and whole.endswith(rest))
        ):
            raise BadConversation(
                f"the chat template's generation prompt does not lead to its text for turn {index + 1}, "
                "so the assistant's tokens cannot be told apart. Give `prompt` and `completion` "
                "columns, or name a folder with another template with --processor."
            )
        return start, stop


def _is_learned(turn: Turn) -> bool:
    """A weight of 0 keeps an assistant's turn as context, as in OpenAI's format."""
    return bool(turn["role"] == "assistant" and turn.get("weight", 1))


def _start(whole: str, prompt: str, before: str, before_as_last: str) -> int | None:
    """Return where a turn starts, from what comes before its content in `whole` and when it is the last."""
    if whole.startswith(prompt):
        return len(prompt)
    if not (whole.startswith(before) and before_as_last.startswith(prompt)):
        return None
    if prompt.startswith(before):  # The prompt opens a reasoning block, which earlier turns do not have.
        return len(before)
    opening = before_as_last[len(prompt) :]
    return len(before) - len(opening) if before.endswith(opening) else None


def checked_turns(conversation: object) -> list[Turn]:
    """Return the turns as a template expects them, without the null keys that a table's reader fills in."""
    if not isinstance(conversation, list | tuple) or not conversation:
        raise BadConversation(f"a conversation must be {_FORM}.")
    if len(conversation) > MAX_TURNS:
        raise BadConversation(
            f"it has {len(conversation):,} turns, and the limit is {MAX_TURNS:,}. Split it."
        )
    turns = []
    for number, given in enumerate(conversation, 1):
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
            raise BadConversation(f"turn {number} has no role. A conversation must be {_FORM}.")
        turn = {key: value for key, value in given.items() if value is not None}
        content = turn.setdefault("content", None)
        if not isinstance(content, str | list) and not (content is None and "tool_calls" in turn):
            raise BadConversation(f"turn {number} has no text as its content.")
        if turn["role"] != "assistant" and turn["role"].strip().lower() == "assistant":
            raise BadConversation(f"turn {number} has the role '{turn['role']}'. Write it 'assistant'.")
        if turn["role"] == "assistant" and turn.get("weight", 1) not in (0, 1):
            raise BadConversation(
                f"turn {number} has the weight {turn['weight']!r}. Give 1 to learn a turn, or 0 not to."
            )
        if reasoning := [turn[key] for key in _REASONING_KEYS if key in turn]:
            turn = {"thinking": reasoning[0], **turn, "reasoning_content": reasoning[0]}
        turns.append(turn)
    roles = dict.fromkeys(turn["role"] for turn in turns)
    if "assistant" not in roles:
        raise BadConversation(f"it has no 'assistant' turn to learn from, only {quoted(roles)}.")
    if not any(map(_is_learned, turns)):
        raise BadConversation("every 'assistant' turn has the weight 0, so it has nothing to learn from.")
    return turns


def _source(companions: Companions) -> str:
    if path := companions.path("chat_template.jinja"):
        return path.read_text(encoding="utf-8-sig")
    for name in "tokenizer_config.json", "chat_template.json":
        source = companions.json(name).get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        if source:
            return str(source)
    raise AutodiffError(
        f"Conversations need a chat template, and {companions.folder} has none, in chat_template.jinja or "
        "tokenizer_config.json. Name the folder of an instruction-tuned model with --processor, or give "
        "`prompt` and `completion` columns."
    )


def _sandbox() -> Any:
    """Return Jinja's immutable sandbox, with what transformers offers to templates."""
    from jinja2 import TemplateError, ext, nodes, parser, sandbox

    class Generation(ext.Extension):
        """`{% generation %}` only writes its body: the turns are found without it."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> nodes.Node:
            line = next(parser.stream).lineno
            return nodes.Scope(
                parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line
            )

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    def tojson(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    now = datetime.now()  # Once, so that all renderings of a conversation agree.
    environment.globals.update(raise_exception=raise_exception, strftime_now=lambda form: now.strftime(form))
    return environment
