"""Hypothesis strategies for the inputs that break kernels.

They draw NumPy arrays. `cuquant.testing.to_device` takes one to the GPU with its strides and alignment.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from .._checks import check_choice
from .._formats.dtypes import float_dtype
from .._spec import Array, DType, Shape
from ._arguments import integer, needs
from ._awkward import FINITE, KINDS, VIEWS, awkward_values, laid_out
from ._dtypes import BFLOAT16, as_dtype

with needs("hypothesis", "strategies"):
    from hypothesis import strategies as st

__all__ = [
    "FINITE",
    "FLOATS",
    "KINDS",
    "VIEWS",
    "arrays",
    "awkward_values",
    "dtypes",
    "laid_out",
    "shapes",
    "views",
]

FLOATS: list[DType] = [BFLOAT16, np.dtype(np.float16), np.dtype(np.float32)]


def _strategy(value: Any, name: str, example: str) -> st.SearchStrategy[Any]:
    if not isinstance(value, st.SearchStrategy):
        raise TypeError(f"{name} must be a Hypothesis strategy, such as {example}, got {value!r}")
    return value


def _listed(values: Any, name: str, example: str) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Sequence):
        raise TypeError(f"{name} must be a list, such as {example}, got {values!r}")
    if not values:
        raise ValueError(f"{name} must list at least one choice, such as {example}, got {values!r}")
    return list(values)


def dtypes() -> st.SearchStrategy[DType]:
    """Draw bfloat16, float16, float32 and, less often, float64.

    Examples
    --------
    >>> from hypothesis import find
    >>> find(cuquant.testing.strategies.dtypes(), lambda dtype: dtype.itemsize == 4)
    dtype('float32')
    """
    return st.sampled_from([*FLOATS, *FLOATS, np.dtype(np.float64)])


def shapes(
    widths: st.SearchStrategy[int] | None = None, most: int = 100_000, ranks: Sequence[int] = (2, 2, 3, 4, 1)
) -> st.SearchStrategy[Shape]:
    """Draw shapes whose last two sizes are small, or on and beside the edges of blocks.

    Parameters
    ----------
    widths : strategy of int, optional
        Replaces the sizes of the last axis.
    most : int
        The other axes shrink to keep the number of elements within this, down to a single row.
    ranks : sequence of int
        The numbers of axes to draw from.

    Examples
    --------
    >>> from hypothesis import find
    >>> find(cuquant.testing.strategies.shapes(ranks=[1]), lambda shape: shape[0] % 128 == 127)
    (127,)
    """
    edges = st.builds(
        int.__add__, st.sampled_from([16, 32, 128, 256, 384]), st.sampled_from([0, 0, 0, -1, 1, 8])
    )
    sizes = edges | st.integers(1, 20)
    last = sizes if widths is None else _strategy(widths, "widths", "st.just(128)")
    most = integer(most, "most", least=1)
    ranks = [integer(rank, "a rank in ranks", least=1) for rank in _listed(ranks, "ranks", "[2]")]

    @st.composite
    def ragged_shapes(draw: st.DrawFn) -> Shape:
        shape = [draw(last)]
        for axis in range(1, draw(st.sampled_from(ranks))):
            size = draw(sizes if axis == 1 else st.integers(1, 3))
            shape.insert(0, min(size, max(most // max(prod(shape), 1), 1)))
        return tuple(shape)

    return ragged_shapes()


def views(odd_bytes: bool = False) -> st.SearchStrategy[str]:
    """Draw names of layouts for `laid_out`.

    Parameters
    ----------
    odd_bytes : bool
        Include addresses that are no multiple of the element's size. Few kernels allow them, and on a GPU
        the fault ends the process's CUDA context.

    Examples
    --------
    >>> from hypothesis import find
    >>> find(cuquant.testing.strategies.views(), lambda view: view != "whole")
    'columns'
    """
    return st.sampled_from(["whole"] * 3 + [view for view in VIEWS if odd_bytes or view != "odd bytes"])


def arrays(
    shapes: st.SearchStrategy[Shape] = shapes(),  # noqa: B008
    dtypes: st.SearchStrategy[DType] | Any = dtypes(),  # noqa: B008
    kinds: Sequence[str] = KINDS,
    views: st.SearchStrategy[str] = views(),  # noqa: B008
    broadcast: bool = True,
) -> st.SearchStrategy[Array]:
    """Draw NumPy arrays with awkward values, in awkward layouts.

    Parameters
    ----------
    shapes : strategy of tuple
        Of rank 1 or more.
    dtypes : strategy of dtype, or one dtype
        Among bfloat16, float16, float32 and float64.
    kinds : sequence of str
        The kinds of `awkward_values` to draw from. `FINITE` leaves out NaN and infinity.
    views : strategy of str
        The layouts of `laid_out` to draw from.
    broadcast : bool
        Now and then, draw a read-only array with a stride of zero.

    Examples
    --------
    >>> from hypothesis import given
    >>> from cuquant.testing import strategies, to_device
    >>> @given(strategies.arrays(strategies.shapes(most=1000), "float32", strategies.FINITE))
    ... def test_a_copy_is_exact(x):
    ...     cuquant.testing.assert_equal(x, to_device(x, "cpu"))
    >>> test_a_copy_is_exact()
    """
    _strategy(shapes, "shapes", "st.just((4, 128))")
    _strategy(views, "views", "st.just('whole')")
    if not isinstance(dtypes, st.SearchStrategy):
        float_dtype(dtype := as_dtype(dtypes, "dtypes"), "dtypes")
        dtypes = st.just(dtype)
    for kind in (kinds := _listed(kinds, "kinds", "['ties']")):
        check_choice("a kind in kinds", kind, KINDS)

    # One seed stands for all the values: Hypothesis cannot draw, or shrink, so many one by one.
    @st.composite
    def awkward_arrays(draw: st.DrawFn) -> Array:
        rng = np.random.default_rng(draw(st.integers(0, 2**16)))
        values = awkward_values(rng, draw(shapes), draw(dtypes), draw(st.sampled_from(kinds)))
        if broadcast and values.size and draw(st.integers(0, 15)) == 15:
            axis = draw(st.integers(0, values.ndim - 1))
            return np.broadcast_to(values.take([0], axis), values.shape)
        return laid_out(values, draw(views))

    return awkward_arrays()
