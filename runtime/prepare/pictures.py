"""A folder with a folder of pictures for each class."""

from __future__ import annotations

import hashlib
import os
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.extras import require_extra
from onnx_autodiff.compiler.messages import counted, listing, quoted
from onnx_autodiff.runtime.prepare.augment import augmented, parse_augment
from onnx_autodiff.runtime.prepare.image_processor import ImageProcessor

if TYPE_CHECKING:
    from PIL.Image import Image

__all__ = ["PictureFolder", "is_picture_folder", "parse_augment"]

MAX_PIXELS = 80_000_000
# A processor scales the shorter side, and so would make a thin picture huge.
MAX_ASPECT_RATIO = 200

# Pillow reads more, but hands some of those to other programs.
_FORMATS = "JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF"
# HEIC and JPEG XL cannot be read, and are listed so that such files are named and not passed over.
_SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|png|webp|bmp|gif|tiff?|p[pgbn]m|avif|hei[cf]|jxl)", re.IGNORECASE)
_SYSTEM_NAMES = {"__macosx", "__pycache__", "$recycle.bin", "@eadir", "desktop.ini", "icon\r", "thumbs.db"}
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation", "dev", "eval"}


def is_picture_folder(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a folder with pictures at any depth, and no .npy file of its own."""
    folder = Path(path)
    return folder.is_dir() and not any(folder.glob("[!.]*.npy")) and any(map(_is_picture, _walk(folder)))


class PictureFolder:
    """`files` and their `labels`, in sorted order. Opening reads each file's header; `load` decodes it.

    A folder that `may_be_flat` needs no classes. Without any, it has no labels.
    """

    def __init__(self, path: str | os.PathLike[str], *, may_be_flat: bool = False) -> None:
        require_extra("data", "PIL", "A folder of pictures")
        folder = Path(path)
        found = list(_walk(folder))
        depth = len(folder.parts)
        self.files = [file for file in found if _is_picture(file) and len(file.parts) > depth + 1]
        self.labels = [_composed(file.parts[depth]).strip() for file in self.files]
        if may_be_flat and not self.files and (flat := list(filter(_is_picture, found))):
            self.files = flat
        else:
            _check_layout(folder, [file.parts[depth:] for file in self.files])
        self.skipped = len(found) - len(self.files)
        _check_headers(self.files)

    def __len__(self) -> int:
        return len(self.files)

    @cached_property
    def checksum(self) -> str:
        """A digest of each picture's label and bytes, in order, wherever the folder lies."""
        digest = hashlib.sha256()
        for file, label in zip(self.files, self.labels or [""] * len(self), strict=True):
            with _naming(file), file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest() + os.fsencode(label) + b"/")
        return digest.hexdigest()

    def load(
        self,
        index: int,
        processor: ImageProcessor,
        augment: Collection[str] = (),
        random: np.random.Generator | None = None,
    ) -> NDArray[np.float32]:
        """Return one picture as the model's input. It is augmented only if `random` is given."""
        from PIL import ImageOps

        with _naming(self.files[index]), _open(self.files[index]) as stored:
            stored.load()
            ImageOps.exif_transpose(stored, in_place=True)
            picture = _rgb(stored)
            if random is not None:
                changed = augmented(picture, augment, random)
                picture = changed if processor.resizes else changed.resize(picture.size)
            return processor(picture)


def _is_picture(file: Path) -> bool:
    return _SUFFIX.fullmatch(file.suffix) is not None


def _composed(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the visible files below `folder`, in sorted order. Links are followed, except back upwards."""
    real = folder.resolve()
    if real in above:
        return
    try:
        with os.scandir(folder) as scan:
            entries = sorted((_composed(entry.name), entry.name, entry.is_dir()) for entry in scan)
    except OSError as error:
        raise AutodiffError(f"{folder} cannot be read: {error.strerror}.") from error
    for _, name, is_folder in entries:
        if not name.startswith(".") and name.lower() not in _SYSTEM_NAMES:
            yield from _walk(folder / name, (*above, real)) if is_folder else [folder / name]


def _check_layout(folder: Path, files: list[tuple[str, ...]]) -> None:
    """Refuse a folder whose top level is not its classes. `files` are the parts of relative paths."""
    if not files:
        raise AutodiffError(
            f"{folder} has no folders of pictures. Put the pictures of each class in a folder that has its "
            f"name, such as {folder / 'cat' / '1.jpg'}."
        )
    top = list(dict.fromkeys(parts[0] for parts in files))
    splits = [name for name in top if name.lower() in _SPLITS]
    only_nested = all(len(parts) > 2 for parts in files)
    if len(splits) > 1 or (len(top) == 1 and only_nested):
        inner = next((name for name in splits if name.lower().startswith("train")), (splits or top)[0])
        raise AutodiffError(
            f"{folder} holds {quoted(top)} where the classes should be. "
            f"Name the folder that has a folder for each class, such as {folder / inner}."
        )


def _check_headers(files: list[Path]) -> None:
    problems = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pillow warns of the large pictures that are refused here.
        for file in files:
            try:
                with _naming(file), _open(file):
                    pass
            except AutodiffError as error:
                problems.append((file, str(error)))
    if problems:
        others = [str(file) for file, _ in problems[1:]]
        more = (
            f" {counted(len(others), 'other file')} cannot be used either: {listing(others)}."
            if others
            else ""
        )
        raise AutodiffError(problems[0][1] + more)


@cache
def _formats() -> list[str]:
    from PIL import Image

    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


@contextmanager
def _open(file: Path) -> Iterator[Image]:
    """Yield a picture within the limits, not yet decoded."""
    from PIL import Image, UnidentifiedImageError

    if not file.is_file():
        raise AutodiffError("it is missing, or is not a regular file")
    try:
        picture = Image.open(file, formats=_formats())
    except UnidentifiedImageError as error:
        raise AutodiffError(f"it is not a picture in one of the formats {listing(_formats())}") from error
    except Image.DecompressionBombError as error:
        raise AutodiffError(f"it has more than the limit of {MAX_PIXELS:,} pixels") from error
    with picture:
        width, height = picture.size
        if width * height > MAX_PIXELS:
            raise AutodiffError(
                f"at {width:,} x {height:,} it has more than the limit of {MAX_PIXELS:,} pixels"
            )
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise AutodiffError(
                f"at {width:,} x {height:,} one side is over {MAX_ASPECT_RATIO} times the other"
            )
        if picture.mode == "F":
            raise AutodiffError("its pixels are floating-point numbers, whose range is unknown")
        yield picture


@contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Pillow's decoders raise errors of many types for a damaged file.
        known = isinstance(error, AutodiffError)
        reason = error if known else getattr(error, "strerror", None) or f"it is damaged ({error})"
        raise AutodiffError(f"{file} cannot be used: {reason}. Replace it or remove it.") from error


def _rgb(picture: Image) -> Image:
    """Return the picture in RGB, without its alpha channel, as transformers' `load_image` does."""
    from PIL import Image

    if picture.mode.startswith("I"):  # Pillow would clip 16 bits to 8, which leaves a white picture.
        values = np.asarray(picture)
        if values.min() < 0 or values.max() >= 2**16:
            raise AutodiffError("its pixels have more than 16 bits, or a sign")
        picture = Image.fromarray((values >> 8).astype(np.uint8))
    picture.info.pop("transparency", None)  # It changes no colour, and a palette's draws a warning.
    return picture if picture.mode == "RGB" else picture.convert("RGB")
