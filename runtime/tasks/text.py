"""Classifying, scoring, embedding and generating text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.hub.data_record import DataRecord
from onnx_autodiff.compiler.messages import counted
from onnx_autodiff.compiler.options import Feeding
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.forward.batch_layout import BatchLayout
from onnx_autodiff.passes.head.added_head import LOGITS
from onnx_autodiff.passes.head.head import HeadKind
from onnx_autodiff.runtime.data.columns import table_sizes, zero_column
from onnx_autodiff.runtime.data.dataset import Dataset, ModelWithLoss, Seed, checksum_of
from onnx_autodiff.runtime.data.filling import as_fed, detached
from onnx_autodiff.runtime.data.readers import Arrays
from onnx_autodiff.runtime.prepare.tokenizer import Tokenizer
from onnx_autodiff.runtime.prepare.tokens import Padded, padded_together
from onnx_autodiff.runtime.tables.roles import Roles
from onnx_autodiff.runtime.tables.table import Table
from onnx_autodiff.runtime.tasks.corpus import Corpus
from onnx_autodiff.runtime.tasks.labels import ask_for_head, settle_classes
from onnx_autodiff.runtime.tasks.rates import TEXT_RATES
from onnx_autodiff.runtime.tasks.task import DEFAULT_BATCH_SIZE, Task
from onnx_autodiff.runtime.tasks.token_inputs import Probe, TokenInputs

GENERATING = ("documents", "completions", "chats")
IGNORED_LABEL = -100
# The default batch is smaller where its longest texts would exceed so many tokens together.
_BATCH_TOKENS = 16_384
# A language model holds a score for each word of its vocabulary at each token.
_GENERATING_BATCH_SIZE, _GENERATING_BATCH_TOKENS = 8, 4_096
_PROBE_TOKENS = 16
# What the manifest must say of a loss's target, for the data to feed it.
_TARGETS: dict[str, dict[str, object]] = {
    "classify": {"holds": "classes", "axes": [0]},
    "regress": {"holds": None},
    "embed": {},
    "distil": {},
    "generate": {"holds": "classes", "shift": True, "ignore_index": IGNORED_LABEL},
}


def kinds_for(head: HeadKind, *, has_teacher: bool) -> list[str]:
    """Return the kinds of table that a model with this head can learn from."""
    # Two sentences without a label are then a pair for the teacher to judge.
    embeds = not (has_teacher and head.has_head and head.output == LOGITS)
    generates = head.has_head and head.per_token
    return ["classify", "regress", *["embed"] * embeds, *(GENERATING if generates else ())]


class TextTask(Task):
    # Whether padding leaves an example's result as it is: a run has shown it, or the model is causal.
    _ignores_padding = False

    def read(self, sources: Sequence[tuple[Table, Roles]], model: ir.Model, head: HeadKind) -> None:
        roles, self._head = sources[0][1], head
        self._roles, self._is_own_loss = roles.columns, not (self.options.loss or self.options.teacher)
        self.options = self.model.with_ties(self.options, for_text=True)
        self.files = [file for table, _ in sources for file in table.files]
        self._inputs = TokenInputs.of(self.model.ports)
        self._fill_all_but(self._inputs.names)
        self.tokenizer = self._tokenizer()
        self._mask_teacher()
        if roles.kind == "documents" and self.options.teacher and not self._is_causal():
            sources = [(table, replace(x, kind="distil")) for table, x in sources]
        self.job = "generate" if (kind := sources[0][1].kind) in GENERATING else kind
        self.rates = TEXT_RATES["embed" if self.job == "distil" else self.job].for_width(self.model.width)
        self._corpora = [Corpus.read(table, x, self.tokenizer) for table, x in sources]
        self.note("Columns", ", ".join(f"{role} is '{name}'" for role, name in roles.columns.items()))
        (ids,) = (port for port in model.graph.inputs if port.name == self._inputs.ids.name)
        for corpus in self._corpora:
            self._examine(corpus, table_sizes(ids))
        self._settle_loss(self._corpora[0])
        self.batch_size = self._batch_size(self._corpora[0])

    def datasets(self, consumer: ModelWithLoss, layout: BatchLayout) -> list[Dataset]:
        ports = {str(port.name): port for port in consumer.data_inputs}
        targets = [detached(ports[name]) for name in self._targets(consumer, **_TARGETS[self.job])]
        return [self._dataset(corpus, targets, layout) for corpus in self._corpora]

    @property
    def record(self) -> DataRecord:
        return replace(super().record or DataRecord(), max_length=self.reading.max_length)

    def review_batches(self, examples: int, held_out: Dataset | None = None) -> None:
        if self.job != "embed" or "negative" in self._roles:
            return
        finding = "An anchor with no other positive to choose from is always right, with a loss of 0"
        if examples < 2:
            raise AutodiffError(
                f"A batch has one pair. {finding}. Give it more, with --batch-size and enough rows for each "
                "process, or add a `negative` column."
            )
        if held_out is not None and held_out.examples < 2:
            self.warnings.append(f"Validation has one pair. {finding}. Give --validate more.")

    def layout(self) -> BatchLayout:
        """It also settles the recurrent states and the side of the padding."""
        layout = super().layout()
        if self.job == "embed" and layout.fixed_batch is not None:
            raise AutodiffError(
                "A contrastive loss compares the texts of a batch, and the model's batch size is fixed. "
                "Export it with a dynamic batch axis."
            )
        self._settle_states(layout)
        # Padding on the right is behind every token that a causal model is asked about.
        if not (self.job == "generate" and self.model.is_causal):
            self._try_out(self._probe(layout))
        self._ignores_padding |= self.job == "generate"
        return layout

    def feeding(self, layout: BatchLayout) -> Feeding:
        known, corpus = super().feeding(layout), self._corpora[0]
        masks = self._inputs.masks
        ids = {self.tokenizer.pad_id, *(x for store in corpus.stores for x in store.distinct_ids().tolist())}
        return replace(
            known,
            tokens=str(self._inputs.ids.name),
            ids=tuple(sorted(ids)),
            ignored_padding=str(masks[0].name)
            if self._ignores_padding and self._is_own_loss and masks
            else "",
            longest=int(corpus.lengths.max()),
            is_repeatable=known.is_repeatable and self._ignores_padding and self.job != "embed",
        )

    def _mask_teacher(self) -> None:
        """Padding does not count."""
        teacher, masks = self.options.teacher, self._inputs.masks
        if teacher and masks and not re.search(r",\s*mask\s*=", teacher, re.IGNORECASE):
            self.options = replace(self.options, teacher=f"{teacher},mask={masks[0].name}")

    def _is_causal(self) -> bool:
        """Where the model's files do not say so, a run tells it from one that labels or fills in tokens."""
        if self.model.is_causal:
            return True
        layout = super().layout()
        self._settle_states(layout)
        return self._probe(layout).is_causal(np.arange(1, _PROBE_TOKENS // 2)[: self.tokenizer.limit])

    def _settle_states(self, layout: BatchLayout) -> None:
        zeroed = self._zero_states(self._inputs.names, layout)
        states = {name: zero_column(self.model.ports[name], 1, layout.axes.get(name, 0)) for name in zeroed}
        self._inputs = replace(self._inputs, states=states)

    def _probe(self, layout: BatchLayout) -> Probe:
        session = self.model.session()
        output = self._head.output or session.outputs[0]
        return Probe(
            session, output, self._inputs, self.filler, self.tokenizer.pad_id, layout.fixed_batch or 1
        )

    def _try_out(self, probe: Probe) -> None:
        store = self._corpora[0].stores[0]
        shortest = np.argsort(np.where(store.lengths > 1, store.lengths, 2**30))[:1]
        ids = store.padded(shortest, self.tokenizer.pad_id).ids[0]
        if self.job == "generate":
            probe.require_causal(ids[:_PROBE_TOKENS])
            return
        if len(ids) > _PROBE_TOKENS:  # The last token may be one that the model looks for.
            ids = np.append(ids[: _PROBE_TOKENS - 1], ids[-1])
        side, self._ignores_padding, warnings = probe.padding_side(ids, per_token=self._head.per_token)
        self._inputs = replace(self._inputs, side=side)
        self.warnings += warnings
        if side == "left":
            self.note("Text", "The model needs its padding on the left")

    def _tokenizer(self) -> Tokenizer:
        asked, fixed = self.reading.max_length, self._inputs.width
        if asked and fixed and asked > fixed:
            raise AutodiffError(f"--max-length is {asked:,}, and the model takes exactly {fixed:,} tokens.")
        return Tokenizer(self.model.companions, asked or fixed)

    def _examine(self, corpus: Corpus, tables: dict[str, int]) -> None:
        highest = max(int(store.distinct_ids().max(initial=0)) for store in corpus.stores)
        for table, rows in tables.items():
            if highest >= rows:
                raise AutodiffError(
                    f"The tokenizer gives the token {highest:,} for {corpus.name}, and the model's table "
                    f"'{table}' has {rows:,} entries. Name the model's own tokenizer with --processor."
                )
        if self.teacher is not None:
            for store in corpus.stores:
                self.teacher.require_same_tokens(self.tokenizer, store.distinct_ids().tolist())
        if cut := sum(store.cut for store in corpus.stores):
            limit = counted(self.tokenizer.limit or 0, "token")
            self.note("Text", f"{counted(cut, 'text')} of {corpus.name} cut to {limit}")
        tuned_on = None if self.trains or self.reading.max_length else self.earlier.max_length
        if tuned_on and (longer := int(np.sum(corpus.lengths > tuned_on))):
            self.warnings.append(
                f"The model was tuned on texts cut to {tuned_on:,} tokens, and {corpus.name} has "
                f"{counted(longer, 'longer example')}. To measure alike, add --max-length {tuned_on}."
            )
        if self.job == "generate" and (idle := len(corpus.stores[0].uncounted)):
            finding = f"nothing to predict within {self.tokenizer.limit:,} tokens"
            advice = "Shorten the prompts, or raise --max-length."
            if idle == len(corpus.lengths):
                raise AutodiffError(f"Every example in {corpus.name} has {finding}. {advice}")
            self.warnings.append(f"{counted(idle, 'example')} in {corpus.name} with {finding}. {advice}")

    def _settle_loss(self, corpus: Corpus) -> None:
        head = self._head
        if self.job == "generate":
            self._use_loss("cross-entropy", of=head.output, shift="true")
        elif self.job == "distil":
            self._use_teacher_alone()
        elif self.job == "embed":
            self._use_contrastive_loss(len(corpus.stores) - 2)
        elif self.job == "classify":
            settle_classes(self, head, corpus.labels)
            self._use_loss("cross-entropy", of=None if self.options.new_head else head.output)
        else:
            self._settle_score(corpus)
            self._use_loss("mse", of=None if self.options.new_head else head.output)

    def _use_contrastive_loss(self, negatives: int) -> None:
        head = self._head
        if head.has_head and (head.per_token or self.class_names):
            raise AutodiffError(
                f"The model's '{head.output}' holds scores for classes or tokens, and anchors and positives "
                "need embeddings. Use the model that was exported for feature extraction."
            )
        pool = self.model.companions.pooling if head.per_token else None
        self._use_loss("contrastive", negatives=str(negatives or ""), pool=pool)

    def _settle_score(self, corpus: Corpus) -> None:
        head, asked = self._head, self.options.new_head
        if asked not in (None, 1):
            raise AutodiffError(f"--new-head asks for {asked:,} outputs, and a score is one. Leave it out.")
        if head.has_head and head.size == 1 and not head.per_token and asked is None:
            return
        if not self.trains:
            raise AutodiffError(
                "The model has no head that gives one score, so train it first: autodiff train."
            )
        classes = head.size if head.has_head and not head.per_token and asked is None else None
        if classes and np.isin(corpus.scores, np.arange(classes + 1)).all():
            self.warnings.append(
                f"The model's trained head is replaced. It gives {classes:,} classes, and {corpus.name} has "
                "scores. To keep it, give its classes as --column label=NAME. If a new head is meant, say so "
                "with --new-head 1."
            )
        ask_for_head(self, head, 1, "for the score")
        self.labels = ["score"]

    def _batch_size(self, corpus: Corpus) -> int:
        size, tokens = DEFAULT_BATCH_SIZE, _BATCH_TOKENS
        if self.job == "generate":
            size, tokens = _GENERATING_BATCH_SIZE, _GENERATING_BATCH_TOKENS
        fitting = tokens // (len(corpus.stores) * int(corpus.lengths.max()))
        return min(size, max(fitting, 2 if self.job == "embed" else 1))

    def _dataset(self, corpus: Corpus, targets: list[ir.Value], layout: BatchLayout) -> Dataset:
        classes = corpus.labels.indices(self.labels or ()) if self.job == "classify" else None
        answers = corpus.scores if classes is None else classes
        inputs, filler, pad_id = self._inputs, self.filler, self.tokenizer.pad_id

        def target(port: ir.Value, rows: Array, tokens: Padded) -> Array:
            if self.job == "generate":
                return np.where(tokens.counted, tokens.ids, IGNORED_LABEL)
            return answers[rows].reshape(-1, *[1] * (len(port.shape or (0,)) - 1))

        def read(rows: Array, _: Seed) -> Arrays:
            tokens = padded_together(
                [(store, rows) for store in corpus.stores], pad_id, side=inputs.side, width=inputs.width
            )
            return inputs.feeds(tokens, filler) | {
                str(x.name): as_fed(x, target(x, rows, tokens)) for x in targets
            }

        fingerprint: dict[str, int | str] = {
            "tokens": "".join(store.checksum for store in corpus.stores),
            "labels": checksum_of(answers),
        }
        filled = filler.meanings | dict.fromkeys(inputs.states, "zero")
        # Anchors must meet all kinds of positives, so their batches are not grouped by length.
        lengths = None if self.job == "embed" or inputs.width else corpus.lengths
        return Dataset(
            corpus.name,
            len(corpus.stores[0]),
            read,
            fingerprint | filler.fingerprint,
            layout.fixed_batch,
            filled=filled,
            lengths=lengths,
            classes=classes,
            is_padded_by_batch=True,
        )
