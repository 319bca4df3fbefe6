"""What the files of a published model are called. Names are relative paths, with forward slashes."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from onnx_autodiff.compiler.errors import AutodiffError

MODEL_NAMES = ("onnx/model.onnx", "model.onnx")
CONFIG = "config.json"
GENAI_CONFIG = "genai_config.json"

# The companions, in groups whose files only make sense together. None of them is code or a pickle.
CONFIGS = (CONFIG, "generation_config.json", GENAI_CONFIG, "quantize_config.json", "ort_config.json")
TOKENIZER = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "normalizer.json",
    "bpe.codes",
    "tokenizer.model",
    "spiece.model",
    "spm.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "source.spm",
    "target.spm",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
PREPROCESSOR = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
SENTENCE_TRANSFORMERS = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
    "[0-9]_Dense/model.safetensors",
)
COMPANIONS = (*CONFIGS, *TOKENIZER, *PREPROCESSOR, *SENTENCE_TRANSFORMERS)


def root_of(file: PurePosixPath) -> PurePosixPath:
    """The top of a model's layout: the file's folder, or the one above a folder called `onnx`."""
    return file.parent.parent if file.parent.name == "onnx" else file.parent


def companions_among(names: Iterable[str], folder: PurePosixPath) -> list[str]:
    """Those of a repository's files that are companions in `folder`."""
    inside = (
        (name, PurePosixPath(name).relative_to(folder))
        for name in names
        if PurePosixPath(name).is_relative_to(folder)
    )
    return [
        name
        for name, path in inside
        if any(len(path.parts) == pattern.count("/") + 1 and path.match(pattern) for pattern in COMPANIONS)
    ]


def files_in(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    """The files in `folder` that match, by name."""
    found = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
    return {path.relative_to(folder).as_posix(): path for path in found if os.path.isfile(path)}


def stays_inside(name: str) -> bool:
    """Whether a path that a file or a user supplies can only lead downwards."""
    return not Path(name).anchor and ".." not in Path(name).parts


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise AutodiffError(f"Cannot read '{path}': {error.strerror}. Check the file.") from error


def read_json(path: Path) -> dict[str, Any]:
    """The object that a JSON file holds."""
    try:
        content = json.loads(read_file(path))
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not JSON ({error})") from error
    if not isinstance(content, dict):
        raise damaged(path, "it is not a JSON object")
    return content


def damaged(path: Path, fault: str) -> AutodiffError:
    return AutodiffError(f"'{path}' is damaged: {fault}. Correct it, or download it again.")


def nested(content: Any, *keys: str) -> Any:
    """`content[key][key]...`, or None where a level is missing."""
    for key in keys:
        content = content.get(key) if isinstance(content, dict) else None
    return content
