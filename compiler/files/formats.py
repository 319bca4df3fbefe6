"""Reading a file as a ModelProto, whatever its name, or saying what the file is instead."""

from __future__ import annotations

import codecs
import re
import stat
import warnings
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from onnx_autodiff.compiler import limits
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.in_place import Extent, skim

_HEAD_BYTES = 4096
_SKIMMED_BYTES = 2**24
_EXPORT = "Export the network to ONNX first, as torch.onnx.export does."
_UNPACK = "Unpack it first."
_TOO_DEEP = f"nests subgraphs beyond the limit of {limits.MAX_SUBGRAPH_DEPTH} levels"
_OTHER_FILES = {
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the model itself with 'git lfs pull'.",
    rb"PK\x03\x04": "a zip archive, as PyTorch checkpoints are. Unpack it, or export the network to ONNX.",
    rb"\x80[\x02-\x05]": f"a Python pickle, as older PyTorch checkpoints are. {_EXPORT}",
    rb"....ORTM": "in onnxruntime's own .ort format. Use the .onnx file that it was converted from.",
    rb"....TFL3": "a TensorFlow Lite model. Convert it to ONNX first.",
    rb"\x89HDF": "an HDF5 file, as Keras models are. Convert it to ONNX first.",
    rb"GGUF": f"a GGUF file. {_EXPORT}",
    rb'....\0\0\0\0\{"': f"a safetensors file, which holds weights and no graph. {_EXPORT}",
    rb"\x1f\x8b": f"compressed with gzip. {_UNPACK}",
    rb"(?i)\s*<(!doctype|html)": "a web page. Download the raw file instead.",
}
_CONTROL_BYTE = re.compile(rb"[\x00-\x08]")
_TEXT_PROTO = re.compile(r"(\s|#.*\n)*+\w+\s*[:{]")
_TEXT_ERRORS = (
    json_format.ParseError,
    text_format.ParseError,
    onnx.parser.ParseError,
    ValueError,
    IndexError,
    RuntimeError,
)


def read_proto(path: Path) -> tuple[onnx.ModelProto, dict[int, Extent]]:
    """Return the model in a binary, text or JSON file, and where its large initializers lie, by position.

    Neither those nor its external data are read.
    """
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            raise AutodiffError(f"'{path}' is {kind}. Name the model's .onnx file.")
        with path.open("rb") as file:
            _refuse_other_files(head := file.read(_HEAD_BYTES), path)
            if status.st_size > limits.MAX_FILE_BYTES:
                raise AutodiffError(
                    f"'{path}' is beyond the limit of 2 GiB for an ONNX file. "
                    "Save the model with external data, and name its .onnx file."
                )
            file.seek(0)
            # Text holds no control byte, and a binary model starts with one: the tag of ir_version.
            if not _CONTROL_BYTE.search(head):
                return _parse_text(file.read(), path), {}
            return _parse_binary(file, status.st_size, path)
    except OSError as error:
        raise AutodiffError(f"Cannot read '{path}': {error.strerror}. Check the path.") from error


def _refuse_other_files(head: bytes, path: Path) -> None:
    if not head.strip():
        raise AutodiffError(f"'{path}' is empty. Export or download the model again.")
    for signature, kind in _OTHER_FILES.items():
        if re.match(signature, head, re.DOTALL):
            raise AutodiffError(f"'{path}' is not an ONNX model: it is {kind}")


def _parse_binary(file: BinaryIO, size: int, path: Path) -> tuple[onnx.ModelProto, dict[int, Extent]]:
    try:
        content, extents = skim(file, size) if size > _SKIMMED_BYTES else (file.read(), {})
        return onnx.load_model_from_string(content, format="protobuf"), extents
    except DecodeError as error:
        file.seek(0)
        if file.read(1) == b"\x08":
            raise AutodiffError(
                f"'{path}' starts like an ONNX model, but is truncated or damaged, or {_TOO_DEEP}. "
                "Copy or download it again, or flatten its control flow."
            ) from error
        raise AutodiffError(f"'{path}' is not an ONNX model. Name the model's .onnx file.") from error


def _parse_text(content: bytes, path: Path) -> onnx.ModelProto:
    text = content.removeprefix(codecs.BOM_UTF8).decode(errors="replace")
    if text.lstrip().startswith("{"):
        form, label = "json", "ONNX's JSON format"
    elif _TEXT_PROTO.match(text):
        form, label = "textproto", "protobuf's text format"
    else:
        form, label = "onnxtxt", "ONNX's text format"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # onnx calls its text format experimental on every read.
            return onnx.load_model_from_string(text, format=form)
    except (DecodeError, RecursionError) as error:  # What is decoded here is the text parser's own output.
        raise AutodiffError(f"'{path}' {_TOO_DEEP}. Flatten its control flow.") from error
    except _TEXT_ERRORS as error:
        raise AutodiffError(
            f"'{path}' holds text, but not a model in {label}: {_summary(error)}. "
            "Correct it, or name the model's .onnx file."
        ) from error


def _summary(error: Exception) -> str:
    """Return a parser's complaint on one line.

    Parsers quote the offending line, which may be the whole file.
    """
    detail = error.args[0] if error.args else ""
    text = " ".join((detail.decode(errors="replace") if isinstance(detail, bytes) else str(detail)).split())
    return (text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}").rstrip(".")
