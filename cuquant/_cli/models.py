"""What the commands that run a model share."""

import argparse
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from .._checkpoints.errors import ModelError
from .._models.model import Model
from .stderr import warn


@contextmanager
def in_single_lines() -> Iterator[None]:
    """A model's warnings and refusals are for the user, and need no traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: warn(str(message))
        try:
            yield
        except ValueError as error:
            raise ModelError(str(error)) from None


def open_model(arguments: argparse.Namespace) -> Model:
    options = {name: getattr(arguments, name) for name in ("scheme", "head", "cache", "dtype", "revision")}
    return Model(arguments.model, **options)
