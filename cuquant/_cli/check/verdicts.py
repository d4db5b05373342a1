"""Computes a case with the reference and with the kernels, and says how far apart the two are."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np

from ..._api.quantized import Quantized
from ..._backends import to_numpy
from ..._backends.moves import moved
from ..._spec import Array


class Place(NamedTuple):
    """Where a case is computed."""

    xp: Any
    put: Callable[[Any], Any]  # brings a NumPy array there, or a `Quantized` of them


class Case(NamedTuple):
    name: str
    compute: Callable[[Place], Sequence[Array]]
    limit: float  # of the difference. At 0, every bit must agree


class Verdict(NamedTuple):
    is_right: bool
    detail: str


REFERENCE = Place(np, lambda x: x)


@contextmanager
def on_gpu() -> Iterator[Place]:
    import cupy

    yield Place(cupy, lambda x: x.to(cupy) if isinstance(x, Quantized) else moved(x, cupy))


def judge(case: Case, place: Callable[[], AbstractContextManager[Place]]) -> Verdict:
    expected = case.compute(REFERENCE)
    with place() as there:
        pairs = [*zip(expected, map(to_numpy, case.compute(there)), strict=True)]
    if not case.limit:
        wrong = sum(np.count_nonzero(_bits(want) != _bits(got)) for want, got in pairs)
        total = sum(want.size for want in expected)
        return Verdict(not wrong, f"{wrong:,} of {total:,} values differ" if wrong else "the same bits")
    worst = float(np.max([_difference(want, got) for want, got in pairs]))
    if not np.isfinite(worst):
        return Verdict(False, "it has NaN or infinity")
    return Verdict(worst <= case.limit, f"differs by {worst:.1e}, and may by {case.limit:.0e}")


def _bits(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def _difference(want: Array, got: Array) -> Array:
    """The largest error of any one value, over the sum of its own size and the array's root mean square."""
    want, got = want.astype(np.float64), got.astype(np.float64)
    return np.max(abs(got - want) / (abs(want) + np.sqrt(np.mean(want**2))))
