"""What comes before a product: norms, gates, round trips and the casts of training."""

from functools import partial

import cuquant
from cuquant import SCHEMES, Gate, Rotation, _backends
from cuquant._ops import BothWays
from cuquant.testing import assert_all_close_or_tiny_diff

from .cases import GIVEN_SCALE, WIDTH, Case, assert_mostly_equal

GATES = {
    "GELU": Gate("gelu"),
    "GELU by tanh": Gate("gelu_tanh"),
    "gpt-oss's gate": Gate(limit=7, alpha=1.702, beta=1, interleaved=True),
}


def assert_mostly_close(expected, actual):
    """For values, of which a few may come from a neighbouring code."""
    expected, actual = expected.astype("float32"), cuquant.to_numpy(actual).astype("float32")
    assert (abs(expected - actual) > 2**-7 * abs(expected) + 1e-5).mean() < 0.005


def norm(scheme, width, adds, block=0):
    options = {"scheme": scheme, "tensor_scale": GIVEN_SCALE if scheme == "nvfp4" else None}
    options["rotation"] = Rotation(block, seed=0) if block else None

    def prepare(x):
        return (x, x[0].copy(), x[::-1].copy()) if adds else (x, x[0].copy())

    def call(arrays):
        return cuquant.rms_norm(*arrays[:2], residual=arrays[2] if adds else None, **options)

    steps = [
        f"RMSNorm {width}",
        "residual" * adds,
        block and f"rotation of {block}",
        scheme and scheme.upper(),
    ]
    compare = assert_mostly_equal if scheme else assert_mostly_close
    key = ("norm",) * (scheme == "fp8" and width == WIDTH and not block)
    return Case(", ".join(filter(None, steps)), width, call, prepare, key=key, compare=compare)


def cases():
    for adds in False, True:
        for width in 2048, 4096, WIDTH, 16384:
            yield from (norm(scheme, width, adds) for scheme in (None, "fp8", "nvfp4"))
        for scheme in "fp8_row", "int8", "mxfp8", "mxfp4", "int4", "uint4":
            yield norm(scheme, WIDTH, adds)
        for block in 32, 128, 256, 4096:
            yield norm("fp8", max(block, WIDTH * (block <= 256)), adds, block)
    for name, gate in GATES.items():
        call = partial(cuquant.quantize, activation=gate)
        yield Case(f"FP8, {name}", 2 * WIDTH, call, compare=assert_all_close_or_tiny_diff)
    for scheme in "fp8", "fp8_row", "fp8_block", "mxfp8", "mxfp4", "int4":
        yield Case(f"fake_quantize {scheme.upper()}", WIDTH, partial(cuquant.fake_quantize, scheme=scheme))
    yield Case("fake_quantize FP8, axis=0", WIDTH, partial(cuquant.fake_quantize, axis=0))
    rotated = partial(cuquant.fake_quantize, rotation=Rotation(128, seed=0))
    yield Case("fake_quantize FP8, rotation of 128", WIDTH, rotated, compare=assert_mostly_close)


def both_ways():
    for name in "fp8", "fp8_block", "fp8_tensor", "mxfp8_up":
        cast = BothWays(SCHEMES[name], SCHEMES[name])
        call = partial(lambda cast, x: tuple(_backends.run(cast, {"x": x})), cast)
        yield Case(f"{name.upper()}, both ways", WIDTH, call, reads=1 if cast.along.block else 2)
