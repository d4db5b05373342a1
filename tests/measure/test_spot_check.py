"""The check of a GPU's sample against the reference."""

import numpy as np
import pytest

import cuquant
from cuquant._formats.schemes import SCHEMES
from cuquant._measure import spot_check


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("shape", [(5,), (1000,), (300, 700), (700, 130), (2, 3, 200, 600)], ids=str)
def test_the_sample_check_sees_one_bit(shape, scheme):
    x = normal(*shape)
    q = cuquant.quantize(x, scheme)
    assert spot_check.mismatch(x, q) is None
    if scheme not in ("fp8_tensor", "nvfp4"):  # else the sample is quantized afresh
        q.codes.view(np.uint8).flat[2] ^= 1
        assert spot_check.mismatch(x, q).endswith("codes differ")
        q.scales.view(np.uint8).flat[0] ^= 1
        assert spot_check.mismatch(x, q).endswith("scales differ")


def test_the_sample_check_sees_a_wrong_rotation(monkeypatch):
    x, trips = normal(4, 256), iter([1, -1])
    q = cuquant.quantize(x, rotation=cuquant.Rotation())
    assert spot_check.mismatch(x, q) is None
    monkeypatch.setattr(spot_check, "dequantize", lambda q, dtype: next(trips) * cuquant.dequantize(q))
    assert spot_check.mismatch(x, q).startswith("after a rotation")
