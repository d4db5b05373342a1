"""Why a model cannot be read or written, in one line."""

import inspect
import warnings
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


def warn_caller(message: str) -> None:
    """Blame the nearest caller outside this package, however deep within it the warning arose."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("cuquant."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
