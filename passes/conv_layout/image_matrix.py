"""A batch of images as one matrix, so that a convolution is a few large matrix products."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnx_autodiff.compiler.build.expr import Dim, Expr
from onnx_autodiff.compiler.shapes.sizes import Size

# Stands for a batch size that is only known at run time, wherever costs are compared.
_USUAL_BATCH = 8


def known(size: Dim) -> int:
    assert isinstance(size, int)
    return size


def likely(batch: Dim | Size) -> int:
    return batch if isinstance(batch, int) else _USUAL_BATCH


@dataclass(frozen=True)
class ImageMatrix:
    """`matrix` is `[height * width * batch, channels]` if `channels_last`, and otherwise its transpose.

    With the batch inside the pixels, no index table depends on its size.
    """

    matrix: Expr
    batch: Dim
    height: int
    width: int
    channels_last: bool

    @classmethod
    def of(cls, x: Expr, channels_last: bool) -> ImageMatrix:
        batch, (channels, height, width) = x.shape[0], map(known, x.shape[1:])
        rows = batch * (height * width)
        # As matrices, or onnxruntime would merge a Transpose with the next into one that has no fast kernel.
        if channels_last:
            matrix = x.reshape([batch * channels, height * width]).mT.reshape([rows, channels])
        else:
            matrix = x.reshape([batch, channels * height * width]).mT.reshape([channels, rows])
        return cls(matrix, batch, height, width, channels_last)

    @property
    def channels(self) -> int:
        return known(self.matrix.shape[int(self.channels_last)])

    def images(self) -> Expr:
        """Return the batch as `[batch, channels, height, width]`."""
        entries = self.channels * self.height * self.width
        x = self.by_pixel() if self.channels_last else self.matrix.reshape([entries, self.batch])
        return x.mT.reshape([self.batch, self.channels, self.height, self.width])

    def with_layout(self, channels_last: bool) -> ImageMatrix:
        if channels_last == self.channels_last:
            return self
        return replace(self, matrix=self.matrix.mT, channels_last=channels_last)

    def by_pixel(self) -> Expr:
        """Return the batch as `[height * width, batch * channels]`."""
        return self.with_layout(True).matrix.reshape([self.height * self.width, self.batch * self.channels])

    def resized(self, x: Expr, height: int, width: int, channels: int, channels_last: bool) -> ImageMatrix:
        """Return other images of the same batch, from a tensor that has their entries in the right order."""
        rows = self.batch * (height * width)
        matrix = x.reshape([rows, channels] if channels_last else [channels, rows])
        return ImageMatrix(matrix, self.batch, height, width, channels_last)

    def with_matrix(self, matrix: Expr) -> ImageMatrix:
        return replace(self, matrix=matrix)

    def plus(self, bias: Expr | None) -> ImageMatrix:
        return self if bias is None else self.with_matrix(self.matrix + per_channel(bias, self.channels_last))


def per_channel(vector: Expr, channels_last: bool) -> Expr:
    return vector if channels_last else vector.unsqueeze(1)
