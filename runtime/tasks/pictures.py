"""Classifying pictures, from a folder for each class. A teacher needs no classes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.messages import counted, listing, quoted
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.forward.batch_layout import BatchLayout
from onnx_autodiff.passes.head.head import describe_head
from onnx_autodiff.runtime.data.dataset import Dataset, ModelWithLoss, Seed, checksum_of
from onnx_autodiff.runtime.data.filling import Ports, as_fed, required
from onnx_autodiff.runtime.data.readers import Arrays
from onnx_autodiff.runtime.prepare.image_processor import ImageProcessor
from onnx_autodiff.runtime.prepare.pictures import PictureFolder
from onnx_autodiff.runtime.tasks.labels import Labels, settle_classes
from onnx_autodiff.runtime.tasks.rates import PICTURE_RATES
from onnx_autodiff.runtime.tasks.task import Task

_CHANNELS = 3


class PictureTask(Task):
    job = "classify"
    rates = PICTURE_RATES

    def read(self, folders: Sequence[tuple[str, PictureFolder]], model: ir.Model) -> None:
        self._port, self._channel_axis = _picture_input(self.model.ports)
        sides = [n for axis, n in enumerate(self._port.shape or ()) if axis not in (0, self._channel_axis)]
        height, width = sides or (None, None)
        size = (height, width) if isinstance(height, int) and isinstance(width, int) else None
        self._processor = ImageProcessor(self.model.companions, size)
        self._fill_all_but([str(self._port.name)])
        self.options = self.model.with_ties(self.options, for_text=False)
        self.files = [file for _, folder in folders for file in folder.files]
        self.example_files = folders[0][1].files
        self._folders = [(f"'{name}'", folder) for name, folder in folders]
        for name, folder in self._folders:
            if folder.skipped:
                self.warnings.append(f"{counted(folder.skipped, 'file')} in {name} skipped: no pictures.")
        if len({bool(folder.labels) for _, folder in folders}) > 1:
            names = quoted(name for name, _ in folders)
            raise AutodiffError(f"Of {names}, only one has a folder for each class. Lay both out alike.")
        self._classes: Sequence[Array | None] = [None] * len(folders)
        if folders[0][1].labels:
            self._classes = self._settle_classes(model)
        else:
            self.job = "distil"
            self._use_teacher_alone()
        if self.reading.augment:
            self.note("Augment", listing(self.reading.augment))

    def datasets(self, consumer: ModelWithLoss, layout: BatchLayout) -> list[Dataset]:
        self._zero_states([str(self._port.name)], BatchLayout())
        expected = {"holds": "classes", "axes": [0]} if self.job == "classify" else {}
        targets = self._targets(consumer, **expected)
        pairs = zip(self._folders, self._classes, strict=True)
        return [self._dataset(*source, classes, targets, layout) for source, classes in pairs]

    def _settle_classes(self, model: ir.Model) -> list[Array]:
        """Return the class of each picture of each folder."""
        found = [Labels(name) for name, _ in self._folders]
        for labels, (_, folder) in zip(found, self._folders, strict=True):
            labels.extend(folder.labels, (f"'{label}'" for label in folder.labels), "the folder")
        head = describe_head(model)
        settle_classes(self, head, found[0])
        self._use_loss("cross-entropy", of=None if self.options.new_head else head.output)
        return [labels.indices(self.labels or ()) for labels in found]

    def _dataset(
        self, name: str, folder: PictureFolder, classes: Array | None, targets: list[str], layout: BatchLayout
    ) -> Dataset:
        def picture(row: int, seed: Seed) -> Array:
            # Seeded for each picture, so that ranks draw what one process would.
            random = None if seed is None or not self.reading.augment else np.random.default_rng([*seed, row])
            return folder.load(row, self._processor, self.reading.augment, random)

        def read(rows: Array, seed: Seed) -> Arrays:
            pixels = np.moveaxis(
                np.stack([picture(row, seed) for row in rows.tolist()]), 1, self._channel_axis
            )
            batch = self.filler.completed({str(self._port.name): as_fed(self._port, pixels)}, len(rows))
            return (
                batch if classes is None else batch | dict.fromkeys(targets, classes[rows].astype(np.int64))
            )

        fingerprint: dict[str, int | str] = {
            "pictures": folder.checksum,
            "preparation": checksum_of(picture(0, None)),
            "labels": 0 if classes is None else checksum_of(classes),
        }
        return Dataset(
            name,
            len(folder),
            read,
            fingerprint | self.filler.fingerprint,
            layout.fixed_batch,
            filled=self.filler.meanings,
            classes=classes,
        )


def values_of_a_picture(ports: Ports) -> float:
    """Return how many numbers the model takes for an RGB picture: 0 for none, and infinity for any size."""
    try:
        port, axis = _picture_input(ports)
    except AutodiffError:
        return 0
    if port.shape is None:
        return 0
    sizes = [n for n in port.shape[1:] if isinstance(n, int) and n > 0]
    if len(sizes) < 2:  # A table cannot fill two open axes.
        return math.inf
    return math.prod(sizes) if port.shape[axis] == _CHANNELS else 0


def _picture_input(ports: Ports) -> tuple[ir.Value, int]:
    """Return the input for a batch of RGB pictures, and the axis of its channels."""
    floats = [x for x in required(ports).values() if x.dtype is not None and x.dtype.is_floating_point()]
    found = [x for x in floats if x.shape is None or x.shape.rank() == 4]
    if len(found) == 1:
        sizes = [n if isinstance(n, int) else None for n in found[0].shape or (None,) * 4]
        if sizes[1] == _CHANNELS or (sizes[1] is None and sizes[3] != _CHANNELS):
            return found[0], 1
        if sizes[3] == _CHANNELS:
            return found[0], 3
    inputs = quoted(f"{x.name} {x.shape}" for x in required(ports).values())
    raise AutodiffError(
        f"Pictures need one float input of shape [batch, 3, height, width], or with its channels last, "
        f"and the model takes {inputs}. Save the data as arrays."
    )
