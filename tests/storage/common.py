"""The arrays and stored files that the tests of storage share, and their comparison."""

from pathlib import Path

import numpy as np

from cuquant import Quantized, to_numpy
from cuquant._api.fields import ARRAYS

from ..support.checks import normal

STORED = Path(__file__).with_name("stored")
VERSION_1 = STORED / "version-1.safetensors"
X = normal((3, 18, 67))
COUNTS = np.array([-1, 16, 17], np.int32)


def assert_same(ref, got):
    """Byte for byte, in arrays, `Quantized` or dictionaries of them."""
    if isinstance(ref, dict):
        assert list(got) == sorted(ref)
        for name in ref:
            assert_same(ref[name], got[name])
    elif isinstance(ref, Quantized):
        for field in "scheme", "shape", "dtype", "axis", "layout", "rotation":
            assert getattr(got, field) == getattr(ref, field)
        for part in ARRAYS:
            assert_same(getattr(ref, part), getattr(got, part))
    elif ref is None:
        assert got is None
    else:
        ref, got = to_numpy(ref), to_numpy(got)
        assert (got.dtype, got.shape, got.tobytes()) == (ref.dtype, ref.shape, ref.tobytes())
