"""Random changes to a training picture that leave its class as it is."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from onnx_autodiff.compiler.errors import UsageError
from onnx_autodiff.compiler.messages import did_you_mean, near_names

if TYPE_CHECKING:
    from PIL.Image import Image

AUGMENTATIONS = "flip", "crop"

# The processor's own centre crop follows, so this is milder than the 8% of training from scratch.
_LEAST_AREA = 0.5
_MOST_STRETCH = 4 / 3


def parse_augment(text: str) -> tuple[str, ...]:
    """Return the augmentations that the value of --augment names, in a fixed order."""
    names = [name.strip().lower() for name in text.split(",")]
    for name in names:
        if name not in AUGMENTATIONS:
            hint = did_you_mean(near_names(name, AUGMENTATIONS))
            raise UsageError(f"--augment takes flip, crop or flip,crop, and not '{name}'. {hint}".strip())
    return tuple(name for name in AUGMENTATIONS if name in names)


def augmented(picture: Image, names: Collection[str], random: np.random.Generator) -> Image:
    from PIL.Image import Transpose

    if "crop" in names:
        area, stretch = random.uniform(_LEAST_AREA, 1), _MOST_STRETCH ** random.uniform(-1, 1)
        width = min(picture.width, math.ceil(picture.width * math.sqrt(area * stretch)))
        height = min(picture.height, math.ceil(picture.height * math.sqrt(area / stretch)))
        left, top = (
            int(random.integers(spare + 1)) for spare in (picture.width - width, picture.height - height)
        )
        picture = picture.crop((left, top, left + width, top + height))
    if "flip" in names and random.random() < 0.5:
        picture = picture.transpose(Transpose.FLIP_LEFT_RIGHT)
    return picture
