"""From MODEL, as a user names it, to the .onnx file on this machine."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.load import external_locations
from onnx_autodiff.compiler.hub import layout, ownership
from onnx_autodiff.compiler.hub.repository import Repository, hub_address
from onnx_autodiff.compiler.messages import did_you_mean, near_names, quoted

_PYTORCH_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_EXPORT = "Export it first, as 'optimum-cli export onnx' does, or name a model that is published as ONNX."


@dataclass(frozen=True)
class Location:
    name: str  # As typed.
    file: Path
    root: Path  # The top of the layout: the file's folder, or the one above a folder called `onnx`.
    is_folder: bool  # Whether it was given as a folder or as hf://.


def locate(model: str | os.PathLike[str], *, quiet: bool = False) -> Location:
    """Find the file that MODEL means. One on the hub is downloaded, with its external data and companions.

    A local path that is not a folder is taken as it is, and left for the loader to judge.
    """
    if address := hub_address(model):
        file = _download(Repository(address, quiet=quiet))
        return Location(address, file, _root(file), is_folder=True)
    name, path = os.fspath(model), Path(model)
    if not (name and os.path.isdir(path)):
        return Location(name, path, _root(path), is_folder=False)
    found = [*path.glob("*"), *path.glob("*/*.onnx")]
    names = {x.relative_to(path).as_posix() for x in found}
    file = path / _choose(name, names, path.joinpath, lambda x: ownership.was_written_into(path, x))
    return Location(name, file, _root(file) if file.parent == path else path, is_folder=True)


def _root(file: Path) -> Path:
    if Path(os.path.abspath(file)).parent.name != "onnx":
        return file.parent
    return file.parent.parent if file.parent.name == "onnx" else file.parent / ".."


def _choose(
    folder: str,
    names: Collection[str],
    fetch: Callable[[str], Path],
    is_tuned: Callable[[str], bool] = lambda _: False,
) -> str:
    """The name of the model among a folder's files."""
    for name in layout.MODEL_NAMES:
        if name in names:
            return name
    if layout.GENAI_CONFIG in names:
        named = layout.nested(layout.read_json(fetch(layout.GENAI_CONFIG)), "model", "decoder", "filename")
        if isinstance(named, str) and PurePosixPath(named).as_posix() in names:
            return PurePosixPath(named).as_posix()
    if others := sorted(name for name in names if name.endswith(".onnx")):
        if len(tuned := list(filter(is_tuned, others))) == 1:
            return tuned[0]
        raise AutodiffError(
            f"'{folder}' has neither onnx/model.onnx nor model.onnx. It has {quoted(others, 16)}. "
            f"Name one, as in '{folder.rstrip('/')}/{others[0]}'."
        )
    if weights := sorted(name for name in names if name.endswith(_PYTORCH_SUFFIXES)):
        raise AutodiffError(f"'{folder}' has PyTorch weights ('{weights[0]}') and no .onnx file. {_EXPORT}")
    raise AutodiffError(
        f"'{folder}' is a folder with no .onnx file. Name a model, or the folder that has it."
    )


def _download(repository: Repository) -> Path:
    try:
        model = _model_in(repository)
    except AutodiffError:
        repository.require_online()
        raise
    # Companions first: a later run without a connection then finds all of them, if it finds the model.
    for folder in dict.fromkeys([model.parent, layout.root_of(model)]):
        for name in layout.companions_among(repository.files, folder):
            repository.fetch(name)
    file = repository.fetch(str(model))
    for location in filter(layout.stays_inside, external_locations(file)):  # The loader refuses the others.
        if (name := str(model.parent / location)) not in repository.files:
            repository.require_online()
            raise AutodiffError(
                f"'{repository.address}' lacks '{name}', which holds the weights of '{model}'. "
                "Name another of its models, or tell its publisher."
            )
        repository.fetch(name)
    return file


def _model_in(repository: Repository) -> PurePosixPath:
    path = repository.path
    if str(path) in repository.files:
        return path
    inside = [x.relative_to(path) for x in map(PurePosixPath, repository.files) if x.is_relative_to(path)]
    if path.name and not inside:
        models = [name for name in repository.files if name.endswith(".onnx")]
        known = f"It has {quoted(models, 16)}." if models else "It has no .onnx file."
        advice = did_you_mean(near_names(str(path), models), known)
        raise AutodiffError(f"The repository of '{repository.address}' has no '{path}'. {advice}")
    return path / _choose(
        repository.address, set(map(str, inside)), lambda x: repository.fetch(str(path / x))
    )
