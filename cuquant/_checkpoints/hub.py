"""Downloads a model from Hugging Face, all of it from one commit."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from . import contents
from .contents import CONFIG, INDEX, SETTINGS_FILES
from .errors import ModelError, Warn, import_extra

_NOT_OPEN_STATUSES = 401, 403, 404  # the hub does not tell a private model from a missing one

# It is given a folder that has a model's settings alone, and can refuse the model before its weights come.
Check = Callable[[Path], object]


class Located(NamedTuple):
    path: Path
    remote_files: Sequence[str] = ()  # all of a repository's, downloaded or not
    fetch: Callable[[str], Path] | None = None  # downloads one of them, from the same commit


def download(name: str, revision: str | None, warn: Warn, check: Check, with_companions: bool) -> Located:
    """Bring a model into Hugging Face's cache or, where the hub cannot be asked, find it there."""
    missing = f"{name}: no such file or folder"
    hub = import_extra("huggingface_hub", f"{missing}, and looking on Hugging Face")
    import_extra("safetensors", f"{name}: reading it")  # find out before the download
    try:
        # A branch may move between two files, and each commit has a folder of its own in the cache.
        commit = hub.resolve_revision(name, revision=revision).resolved
        files = hub.list_repo_files(name, revision=commit)
    except Exception as error:  # the HTTP library's own errors come through, and it varies with the version
        cached = _cached(hub, name, revision)
        if cached is None:
            raise ModelError(f"{missing}, and {_problem(hub, error)}") from None
        warn(f"{name}: using the cached copy, as {_problem(hub, error)}")
        return Located(cached)

    fetch = cache(partial(_fetch, hub, name, commit))
    chosen = contents.choose_files(name, files, fetch)
    settings = [fetch(file) for file in (CONFIG, *SETTINGS_FILES) if file in files]
    if settings:
        check(settings[0].parent)
    wanted = _with_shards(name, chosen, files, fetch)
    if with_companions:
        if CONFIG not in files:
            raise ModelError(f"{name}: has no {CONFIG}")
        wanted = [*filter(contents.is_companion, files), *wanted, *contents.side_files(files, chosen)]
    for file in wanted:
        fetch(file)
    return Located(fetch(chosen[0]).parent, files, fetch)


def _with_shards(name: str, chosen: list[str], files: list[str], fetch: Callable[[str], Path]) -> list[str]:
    """List the files of weights, which an index stands for."""
    if not chosen[0].endswith(INDEX):
        return chosen
    shards = sorted(set(contents.read_index(fetch(chosen[0])).values()))
    for shard in shards:
        if shard not in files:
            raise ModelError(f"{name}: {shard} is missing, though {chosen[0]} names it")
    return shards


def _fetch(hub: Any, name: str, commit: str, file: str) -> Path:
    try:
        return Path(hub.hf_hub_download(name, file, revision=commit))
    except Exception as error:
        raise ModelError(f"{name}: cannot download {file}: {_problem(hub, error)}") from None


def _cached(hub: Any, name: str, revision: str | None) -> Path | None:
    try:
        # No file is required of the snapshot here: Model says what it lacks.
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True))
    except (OSError, ValueError):
        return None


def _problem(hub: Any, error: Exception) -> str:
    """Say in one line why a request failed."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, hub.errors.GatedRepoError):
        # Only the hub knows whether to log in, to ask for access or to wait for it.
        return f"Hugging Face says: {' '.join(str(error).split())}"
    if isinstance(error, hub.errors.RevisionNotFoundError):
        return "the model on Hugging Face has no such revision"
    if status in _NOT_OPEN_STATUSES:
        return "Hugging Face has no such model open to you (a private one needs `hf auth login`)"
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"the request to Hugging Face failed ({cause})"
