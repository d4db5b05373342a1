"""`write_rows`, into random slots of caches of 8 heads of 128."""

import cupy
import numpy as np

import cuquant
from cuquant.testing import assert_equal

from . import timing
from .cases import BF16, GIVEN_SCALE

_HEADS = 8, 128


def _measure(scheme, slots, count):
    given = {"tensor_scale": GIVEN_SCALE} if scheme in ("fp8_tensor", "nvfp4") else {}
    cache = cuquant.quantize(cupy.zeros((slots, *_HEADS), np.float16), scheme, **given)
    inputs = [x.reshape(count, *_HEADS) for x in timing.inputs(count, np.prod(_HEADS), BF16)]
    random = np.random.default_rng(0)
    jobs = [(cupy.asarray(random.choice(slots, count, replace=False)), x) for x in inputs]
    rows, x = jobs[0]
    written = cuquant.write_rows(cache, rows, x)[rows]
    assert_equal(cuquant.quantize(x, scheme, **given).codes, written.codes)
    return x.nbytes + rows.nbytes + written.nbytes, timing.seconds(
        lambda job: cuquant.write_rows(cache, *job), jobs
    )


def rows(copy):
    for scheme in "fp8", "fp8_row", "fp8_tensor", "mxfp8", "nvfp4":
        row = {"scheme": scheme}
        for slots in 2**17, 2**21:
            timing.release()
            moved, time = _measure(scheme, slots, 16384)
            row[f"16384 rows into {slots}"] = f"{moved / time / copy:.1%}"
            row[f"16 rows into {slots}, us"] = f"{_measure(scheme, slots, 16)[1] * 1e6:.2f}"
        yield row
