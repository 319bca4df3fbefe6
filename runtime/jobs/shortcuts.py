"""The data's side of what a run need not compute: padding, a frozen prefix, and most of the check's batch."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnx_autodiff.compiler.analysis.effects import Effects
from onnx_autodiff.compiler.build.extract import extract
from onnx_autodiff.compiler.graph.graphs import all_nodes
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.base.compiled import Compiled
from onnx_autodiff.runtime.data.dataset import Dataset
from onnx_autodiff.runtime.data.features import with_features
from onnx_autodiff.runtime.data.readers import Arrays
from onnx_autodiff.runtime.data.token_columns import TokenColumns, without_padding
from onnx_autodiff.runtime.engine.ort import Session
from onnx_autodiff.runtime.train.launch import Launcher

_PROBES, _CANDIDATES = 3, 64
# The statistics of two values leave hardly any gradient.
_SAMPLED, _SAMPLED_FOR_STATISTICS = 2, 4


@dataclass(frozen=True)
class Feeder:
    """Brings the data of a compiled model to the form that it is fed in."""

    compiled: Compiled
    launcher: Launcher

    def fed(self, data: Dataset) -> Dataset:
        if (prefix := self.compiled.shortcuts.prefix) is not None:
            return with_features(data, self._prefix, prefix.passed)
        return self.trimmed(data)

    def batch(self, data: Dataset, rows: Array) -> Arrays:
        """Return one batch, outside the run."""
        return self._both(data.batch(data.short_rows(rows)))[0]

    def first_batch(self, data: Dataset, rows: Array) -> Arrays:
        """Return it at its full size, at which a provider may choose other kernels."""
        return self._both(data.batch(rows))[0]

    def samples(self, data: Dataset, rows: Array) -> Iterator[tuple[Arrays, Arrays]]:
        """Yield inputs for the check, each also as the source takes it: a few short examples, then `rows`.

        The second serve where the model does not run on the first, or shows no gradient there.
        """
        few = data.short_rows(rows)[: _SAMPLED_FOR_STATISTICS if self.compiled.statistics else _SAMPLED]
        batch = data.batch(rows if data.fixed_batch else few)
        columns = TokenColumns.of(self.compiled, batch)
        yield self._both(short := columns.shortened(batch) if columns else batch)
        if short is not batch or not (data.fixed_batch or len(few) == len(rows)):
            yield self._both(data.batch(data.short_rows(rows)))

    def _both(self, batch: Arrays) -> tuple[Arrays, Arrays]:
        if (prefix := self.compiled.shortcuts.prefix) is None:
            return batch, batch
        return self._prefix.run(batch) | {name: batch[name] for name in prefix.passed}, batch

    @functools.cached_property
    def _prefix(self) -> Session:
        assert self.compiled.shortcuts.prefix is not None
        return self.launcher.session(self.compiled.shortcuts.prefix.model)

    def trimmed(self, data: Dataset) -> Dataset:
        """Padding takes part in random draws, in batch statistics and in a dynamic quantizer's range."""
        compiled, model = self.compiled, self.compiled.model
        has_mask = any("mask" in str(x.name).lower() for x in compiled.data_inputs)
        if data.is_padded_by_batch or not has_mask or compiled.statistics or compiled.shortcuts.prefix:
            return data
        first = data.first_rows(_CANDIDATES)
        columns = TokenColumns.of(compiled, batch := data.batch(first))
        if columns is None or not columns.is_one_sequence:
            return data
        if Effects(model.functions).of_graph(model.graph).random:
            return data
        if any(node.op_type.startswith("DynamicQuantize") for node in all_nodes(model)):
            return data
        shortest = first[np.argsort(np.count_nonzero(batch[columns.mask], 1), kind="stable")]
        probes = [np.resize(shortest[: 1 + n], data.fixed_batch or 1 + n) for n in range(_PROBES)]
        return without_padding(data, columns, probes, self._loss)

    def _loss(self, batch: Arrays) -> float:
        session, weights = self._forward
        return float(session.run(batch | weights)[self.compiled.manifest.loss].item())

    @functools.cached_property
    def _forward(self) -> tuple[Session, Arrays]:
        """The model up to its loss, and values for its layers of zeros, which would hide any effect."""
        graph, manifest = self.compiled.model.graph, self.compiled.manifest
        forward = extract(
            self.compiled.model, "forward", [], [x for x in graph.outputs if x.name == manifest.loss]
        )
        random, weights = np.random.default_rng(0), {}
        for name in manifest.applied:
            if (tensor := graph.initializers[name].const_value) is not None and not tensor.numpy().any():
                weights[name] = random.normal(0, 0.1, tensor.shape.numpy()).astype(tensor.dtype.numpy())
        return self.launcher.session(forward), weights
