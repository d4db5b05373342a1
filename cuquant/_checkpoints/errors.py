"""Why a model cannot be read or written, in one line."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

Warn = Callable[[str], object]


class ModelError(ValueError):
    """The message starts with the name of what is at fault."""


def import_extra(module: str, problem: str) -> Any:
    """Import a module of the `models` extra, or fail with `problem` and the fix."""
    try:
        return import_module(module)
    except ImportError:
        raise ModelError(f"{problem} needs {module}: pip install 'cuquant[models]'") from None
