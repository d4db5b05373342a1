"""Turns a name into a local path, downloading a model if need be."""

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from . import contents
from .contents import CONFIG, INDEX, PICKLES, SETTINGS_FILES, WEIGHTS
from .errors import ModelError, Warn, import_extra

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_ENDINGS = (WEIGHTS, *PICKLES, ".npy", ".npz", ".json", ".gguf", ".onnx")


class Located(NamedTuple):
    path: Path
    remote_files: Sequence[str] = ()  # all of a repository's, downloaded or not


def locate(name: str, warn: Warn, check: Callable[[Path], object], with_companions: bool = False) -> Located:
    """The file or folder of that name if there is one, else the Hugging Face model's folder in the cache.

    `check` sees that folder with its settings alone, and can refuse it before the weights come.
    """
    path = Path(name)
    if name and path.exists():
        return Located(path)
    missing = f"{name or repr(name)}: no such file or folder"
    if not _HUB_NAME.fullmatch(name) or name.endswith(_FILE_ENDINGS):
        raise ModelError(missing)
    if "/" in name and path.parent.is_dir():
        raise ModelError(f"{missing} (taken as a path, because the folder {path.parent} exists)")

    hub = import_extra("huggingface_hub", f"{missing}, and looking on Hugging Face")
    import_extra("safetensors", f"{name}: reading it")  # find out before the download
    hub.logging.set_verbosity_error()
    try:
        files = hub.list_repo_files(name)
    except Exception as error:  # the HTTP library's own errors come through, and it varies with the version
        if (cached := _cached(hub, name)) is None:
            raise ModelError(f"{missing}, and {_hub_problem(error)}") from None
        warn(f"{name}: using the cached copy, as {_hub_problem(error)}")
        return Located(cached)

    fetch = cache(partial(_download, hub, name))
    chosen = contents.choose_files(name, files, fetch)
    if settings := [fetch(file) for file in (CONFIG, *SETTINGS_FILES) if file in files]:
        check(settings[0].parent)
    if with_companions:
        if CONFIG not in files:
            raise ModelError(f"{name}: has no {CONFIG}")
        for file in filter(contents.is_companion, files):
            fetch(file)
    paths = [fetch(file) for file in chosen]
    if paths[0].name.endswith(INDEX):
        shards = sorted(set(contents.read_index(paths[0]).values()))
        if absent := [shard for shard in shards if shard not in files]:
            raise ModelError(f"{name}: {absent[0]} is missing, though {paths[0].name} names it")
        for shard in shards:
            fetch(shard)
    if with_companions:
        for file in contents.side_files(files, chosen):
            fetch(file)
    return Located(paths[0].parent, files)


def locate_model(
    name: str, warn: Warn, check: Callable[[Path], object], with_companions: bool = False
) -> Located:
    """As `locate`, for a whole model."""
    located = path, _ = locate(name, warn, check, with_companions)
    if not path.is_dir():
        if not path.name.endswith((WEIGHTS, INDEX)):
            raise ModelError(f"{name}: is not a model folder, a {WEIGHTS} file or an index")
        contents.check_whole(name, path)
    return located


def folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _download(hub: Any, name: str, file: str) -> Path:
    try:
        return Path(hub.hf_hub_download(name, file))
    except Exception as error:
        raise ModelError(f"{name}: cannot download {file}: {_hub_problem(error)}") from None


def _cached(hub: Any, name: str) -> Path | None:
    try:
        # No file is required of the snapshot here: Model says what it lacks.
        return Path(hub.snapshot_download(name, allow_patterns=[], local_files_only=True))
    except (OSError, ValueError):
        return None


def _hub_problem(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):  # the hub does not tell a private model from a missing one
        return "Hugging Face has no such model open to you (a private or gated one needs `hf auth login`)"
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"the request to Hugging Face failed ({cause})"
