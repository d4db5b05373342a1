"""A folder that appears whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .._display import size_text
from .errors import ModelError


def check_destination(name: str) -> Path:
    path = Path(name)
    # realpath, because `missing/../model` names the model as soon as `missing` is made.
    if os.path.lexists(path) or os.path.lexists(os.path.realpath(path)):
        raise ModelError(f"{path}: already exists, and is never written over; name a new folder")
    parent = _existing_parent(path)
    if not parent.is_dir():
        raise ModelError(f"{path}: cannot be made, as {parent} is not a folder")
    return path


@contextmanager
def creating(path: Path, needed: int) -> Iterator[Path]:
    """A hidden folder to fill, on the same file system, which then becomes `path` or disappears."""
    parent = _existing_parent(path)
    free = shutil.disk_usage(parent).free
    if free < needed:
        raise ModelError(f"{path}: needs {size_text(needed)}, and its disk has {size_text(free)} free")
    draft = parent / f".cuquant-{os.urandom(4).hex()}.partial"
    try:
        draft.mkdir()
        yield draft
        check_destination(str(path))  # it may have appeared since, and rename replaces an empty folder
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.rename(path)
    except OSError as error:
        culprit = error.filename if error.filename and draft.name not in str(error.filename) else path
        raise ModelError(f"{culprit}: {error.strerror or error}; nothing was written") from None
    except MemoryError:  # CuPy's OutOfMemoryError is one
        raise ModelError(f"{path}: out of memory; nothing was written") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _existing_parent(path: Path) -> Path:
    return next(parent for parent in path.parents if os.path.lexists(parent))
