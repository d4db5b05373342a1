"""The strategies of cuquant.testing must draw the inputs that they promise."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from cuquant.testing import strategies
from cuquant.testing.strategies import FINITE, FLOATS, VIEWS, arrays, awkward_values, laid_out, shapes

from ..support.checks import assert_same_bits, normal

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("kind", strategies.KINDS)
def test_each_kind_of_values(kind, dtype):
    values = awkward_values(np.random.default_rng(1), (64, 128), dtype, kind)
    assert (values.shape, values.dtype) == ((64, 128), dtype)
    x, info = np.abs(values.astype(np.float64)), ml_dtypes.finfo(dtype)
    assert np.isfinite(x).all() == (kind in FINITE)
    peaks = x.reshape(-1, 16).max(1)
    assert {
        "outliers": lambda: x.max() > 100 * np.median(x),
        "ties": lambda: x.max() in (127, 448) and (x % 1 == 0.5).mean() > 0.3,
        "4-bit ties": lambda: (values.min(1) == -7.5).all() and (values.max(1) == 7.5).all(),
        "one-sided": lambda: set(np.signbit(values).mean(1)) == {0, 1},
        "binades": lambda: peaks.min() < float(info.tiny) and peaks.max() > float(info.max) / 32,
        "zeros": lambda: (peaks == 0).mean() > 0.9 and np.signbit(values[x == 0]).any(),
        "tiny": lambda: 0 < x.max() < float(info.smallest_subnormal) * 2**22,
        "huge": lambda: x.max() == float(info.max),
        "nonfinite": lambda: np.count_nonzero(~np.isfinite(x)) <= 2,
    }[kind]()
    assert awkward_values(RNG, (0, 3), dtype, kind).shape == (0, 3)


def test_views_keep_the_values_and_all_differ_in_layout():
    values = normal((2, 3, 8), np.float32)
    views = [laid_out(values, view) for view in VIEWS]
    for view in views:
        assert_same_bits(values, view)
        assert not np.shares_memory(values, view)
    assert len({(view.strides, view.ctypes.data % 16) for view in views}) == len(VIEWS)


@given(arrays(shapes(st.integers(1, 40), most=200, ranks=[2, 3]), "float16", FINITE))
def test_arrays_stay_within_what_was_asked(x):
    assert (x.dtype, x.ndim in (2, 3), x.shape[-1] <= 40, 0 < x.size <= 200) == (np.float16, True, True, True)
    assert x.flags.aligned
    assert np.isfinite(x).all()


@pytest.mark.parametrize(
    "wanted",
    [
        pytest.param(lambda x: x.shape[-1] % 128 == 1 and x.shape[-1] > 1, id="ragged"),
        pytest.param(lambda x: x.ndim == 4, id="batches"),
        pytest.param(lambda x: x.dtype == np.float64, id="float64"),
        pytest.param(lambda x: min(x.strides) < 0, id="reversed"),
        pytest.param(lambda x: 0 in x.strides and not x.flags.writeable, id="broadcast"),
        pytest.param(lambda x: not x.flags.aligned, id="odd bytes"),
        pytest.param(lambda x: np.isnan(x).any(), id="nan"),
    ],
)
def test_awkward_arrays_are_drawn(wanted):
    drawn = arrays(shapes(most=1000), views=strategies.views(odd_bytes=True))
    assert wanted(find(drawn, wanted, settings=settings(max_examples=2000, phases=[Phase.generate])))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: arrays((4, 128)), TypeError, r"shapes must be a Hypothesis strategy, such as st.just\("),
        (lambda: arrays(views="whole"), TypeError, "views must be a Hypothesis strategy"),
        (lambda: arrays(dtypes="int8"), TypeError, "dtypes must .*int8"),
        (lambda: arrays(kinds="ties"), TypeError, "kinds must be a list.*got 'ties'"),
        (lambda: arrays(kinds=["big"]), ValueError, "kinds.*huge.*got 'big'"),
        (lambda: shapes(ranks=[]), ValueError, "ranks must list at least one"),
        (lambda: shapes(most=0), ValueError, "most must be at least 1, got 0"),
        (lambda: awkward_values(0, (4,), "float32", "ties"), TypeError, "rng must be a numpy.random.Gen"),
        (lambda: awkward_values(RNG, (), "float32", "ties"), ValueError, "shape must have at least one axis"),
        (lambda: laid_out(np.ones(2), "flipped"), ValueError, "view.*reversed.*got 'flipped'"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
