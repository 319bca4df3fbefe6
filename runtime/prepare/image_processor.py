"""A picture as a model's input: resized, cropped, scaled and normalized."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.hub.companions import Companions
from onnx_autodiff.runtime.prepare.image_settings import ImageSettings, Size, read_image_settings

if TYPE_CHECKING:
    from PIL.Image import Image


class ImageProcessor:
    """Called with an RGB picture, it returns float32 [3, height, width]."""

    def __init__(self, companions: Companions, size: Size | None = None) -> None:
        """`size` is the height and width that the model's input is fixed to, if it is."""
        self._settings = settings = read_image_settings(companions, size)
        self._table = _value_table(settings)
        own = settings.crops[-1] if settings.crops else settings.resize
        if isinstance(own, tuple) and size and own != size:
            raise AutodiffError(
                f"The image processor in {companions.folder} makes pictures of {_shown(own)}, and the model "
                f"takes {_shown(size)}. Change its size, or name another with --processor."
            )
        side = companions.config.get("image_size")
        chosen = own if isinstance(own, tuple) else size or ((side, side) if isinstance(side, int) else None)
        if chosen is None:
            raise AutodiffError(
                f"The image processor in {companions.folder} leaves pictures at different sizes. "
                "Give its size a height and a width, or name another with --processor."
            )
        self.size: Size = chosen
        self.resizes = settings.resize is not None

    def __call__(self, picture: Image) -> NDArray[np.float32]:
        settings = self._settings
        if picture.mode != "RGB":
            picture = picture.convert("RGB")
        if settings.resize is not None:
            picture = picture.resize(_resized(picture.size, settings.resize), settings.resample)
        for height, width in settings.crops:
            margins = (picture.width - width) / 2, (picture.height - height) / 2
            left, top = (round(margin) if settings.rounds_crop else int(margin // 1) for margin in margins)
            picture = picture.crop((left, top, left + width, top + height))  # What lies outside is black.
        if (found := (picture.height, picture.width)) != self.size:
            raise AutodiffError(
                f"the image processor leaves it at {_shown(found)}, and the model takes {_shown(self.size)}"
            )
        order = (2, 1, 0) if settings.bgr else (0, 1, 2)
        return np.stack(
            [self._table[channel].take(np.asarray(picture.getchannel(channel))) for channel in order]
        )


def _value_table(settings: ImageSettings) -> NDArray[np.float32]:
    """Return what each of the 256 values becomes in each channel, rounded as transformers rounds it."""
    table = np.tile(np.arange(256) * settings.scale, (3, 1)).astype(np.float32)
    for mean, deviation in settings.normalizations:
        table -= np.array(mean, np.float32).reshape(-1, 1)
        table /= np.array(deviation, np.float32).reshape(-1, 1)
    return table


def _resized(width_and_height: tuple[int, int], target: int | Size) -> tuple[int, int]:
    """Return Pillow's width and height for a height and width, or for the length of the shorter side."""
    if not isinstance(target, int):
        return target[1], target[0]
    width, height = (target * side // min(width_and_height) for side in width_and_height)
    return width, height


def _shown(size: Size) -> str:
    return f"{size[0]} x {size[1]}"
