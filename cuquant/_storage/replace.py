"""A file that appears whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .files import check_not_special, new_file, reading


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A safetensors file to write, which then takes the place of `path` or disappears."""
    try:
        target = Path(os.path.realpath(path))
        check_not_special(target)
        draft = target.with_name(f".cuquant-{os.urandom(8).hex()}.tmp")
        try:
            with new_file(draft) as stream:
                if target.exists():
                    shutil.copymode(target, draft)
                yield stream
            with reading(draft):  # safetensors limits the size of a header
                pass
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:  # which would name the draft
        raise OSError(error.errno, error.strerror, str(path)) from None
    except ValueError as error:
        raise ValueError(f"{path}: cannot be written ({error})") from None
