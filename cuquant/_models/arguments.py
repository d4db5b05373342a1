"""Checks of what users pass to a model."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np

from .._backends import to_numpy


def checked_count(value: object, name: str, least: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def is_listed(value: object) -> bool:
    """Whether it has items, and is not text."""
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def checked_ids(ids: Any, name: str, vocabulary: int, rank: int = 1) -> np.ndarray[Any, Any]:
    """Bring token ids to the host, from lists or from an array of any library."""
    rule = f"{name} must be {'a list' if rank == 1 else 'a matrix'} of token ids"
    if not is_listed(ids):
        raise TypeError(f"{rule}, got {type(ids).__name__}")
    # As objects, integers keep any size, and no float or bool among them turns into one.
    array = to_numpy(ids) if hasattr(ids, "dtype") else np.array(ids, object)
    if array.ndim != rank:
        raise ValueError(f"{rule}, got one of shape {array.shape}")
    for kind in set(map(type, array.flat)) if array.dtype == object else [array.dtype.type]:
        if not issubclass(kind, Integral) or kind is bool:
            raise TypeError(f"{rule}, which are integers, got {kind.__name__}")
    outside = array[(array < 0) | (array >= vocabulary)]
    if outside.size:
        raise ValueError(f"{name} must hold token ids from 0 to {vocabulary - 1}, got {outside[0]}")
    return array.astype(np.int32)


def checked_stop(stop: Iterable[int], vocabulary: int) -> frozenset[int]:
    listed = list(stop) if isinstance(stop, set | frozenset) else stop
    return frozenset(checked_ids(listed, "stop", vocabulary).tolist())
