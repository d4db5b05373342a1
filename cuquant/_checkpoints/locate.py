"""Turns a name into a local path, downloading a model if need be."""

import re
from pathlib import Path

from . import contents
from .contents import INDEX, PICKLES, WEIGHTS
from .errors import ModelError, Warn
from .hub import Check, Located, download

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_ENDINGS = (WEIGHTS, *PICKLES, ".npy", ".npz", ".json", ".gguf", ".onnx")


def locate(
    name: str, revision: str | None, warn: Warn, check: Check, with_companions: bool = False
) -> Located:
    """Find the file or folder of that name, or else the Hugging Face model's folder in the cache."""
    path = Path(name)
    if name and path.exists():
        if revision is not None:
            raise ModelError(f"{name}: is a local path, so it has no revision {revision!r}")
        return Located(path)
    missing = f"{name or repr(name)}: no such file or folder"
    if not _HUB_NAME.fullmatch(name) or name.endswith(_FILE_ENDINGS):
        raise ModelError(missing)
    if "/" in name and path.parent.is_dir():
        raise ModelError(f"{missing} (taken as a path, because the folder {path.parent} exists)")
    return download(name, revision, warn, check, with_companions)


def locate_model(
    name: str, revision: str | None, warn: Warn, check: Check, with_companions: bool = False
) -> Located:
    """Do as `locate` does, and refuse what is not a whole model."""
    located = locate(name, revision, warn, check, with_companions)
    if not located.path.is_dir():
        if not located.path.name.endswith((WEIGHTS, INDEX)):
            raise ModelError(f"{name}: is not a model folder, a {WEIGHTS} file or an index")
        contents.check_whole(name, located.path)
    return located


def folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent
