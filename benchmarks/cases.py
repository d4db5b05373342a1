"""The operations that are measured, and how each result is checked."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np

import cuquant
from cuquant import Quantized, Rotation, Scheme, to_numpy
from cuquant._formats.matrices import order_of
from cuquant.testing import assert_all_close_or_tiny_diff, assert_close, assert_equal

BF16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = [BF16, np.dtype(np.float16), np.dtype(np.float32)]
BLOCKS = {"1 x 128": (1, 128), "128 x 1": (128, 1), "128 x 128": (128, 128), "row": (1, None), "tensor": None}
WIDTH = 7168
GIVEN_SCALE = 2**-9
MODEL_WIDTHS = [576, 2880, 3584, 4096, 5120, 7168, 9728, 10944, 11008, 12288, 14336, 15360, 17408, 17920]
MODEL_WIDTHS += [18432, 18944, 21504, 25600, 27648, 28672, 29568, 53248]


@dataclass(frozen=True)
class Case:
    name: str
    width: int
    call: Callable
    prepare: Callable = lambda x: x  # makes the argument, outside the timing
    reads: int = 1
    key: tuple = ()  # by which peers know the operation
    compare: Callable = assert_equal  # the first result, or all if they must be equal
    least_rows: int = 1

    def bytes_moved(self, argument, result):
        return self.reads * sum(a.nbytes for a in arrays_of(argument)) + sum(
            a.nbytes for a in arrays_of(result)
        )

    def check(self, x):
        """Compare with the reference. `x` is small enough for it."""
        argument = self.prepare(x)
        ref, got = (arrays_of(self.call(a)) for a in (on_host(argument), argument))
        for expected, actual in list(zip(ref, got, strict=True))[
            : None if self.compare is assert_equal else 1
        ]:
            self.compare(expected, actual)


def assert_mostly_equal(expected, actual):
    """After a rotation, a norm or a search, whose near ties may fall either way."""
    assert (expected != to_numpy(actual)).mean() < 0.005


def assert_near(expected, actual):
    assert_close(expected, actual, verbose=False)


def arrays_of(value):
    if isinstance(value, tuple):
        return [array for each in value for array in arrays_of(each)]
    if not isinstance(value, Quantized):
        return [value]
    return [array for array in (value.codes, value.scales, value.zero_points) if array is not None]


def on_host(value):
    if isinstance(value, tuple):
        return tuple(map(on_host, value))
    return value.to(np) if isinstance(value, Quantized) else to_numpy(value)


def quantizer(block, element="e4m3", **options):
    return partial(cuquant.quantize, scheme=Scheme(element, block), **options)


def casts():
    for name, block in BLOCKS.items():
        yield Case(f"FP8 {name}", WIDTH, quantizer(block), reads=1 if block else 2, key=("quantize", block))
    yield Case("FP8 tensor, given scale", WIDTH, quantizer(None, tensor_scale=0.01))
    yield Case("FP8 column", WIDTH, quantizer((None, 1)), reads=2)
    yield Case("INT8 1 x 128", WIDTH, quantizer((1, 128), "int8"))
    for name, block in BLOCKS.items():
        yield Case(
            f"dequantize {name}", WIDTH, cuquant.dequantize, quantizer(block), key=("dequantize", block)
        )


def grouped(layout, silu):
    scheme = Scheme(scale="pow2" if layout == "packed" else "float32")
    return partial(
        cuquant.quantize, scheme=scheme, layout=layout, activation="silu_and_mul" if silu else None
    )


def serving():
    for silu in False, True:
        for layout in "row", "column", "packed":
            yield Case(
                f"FP8 1 x 128, {layout}" + ", SiLU" * silu,
                WIDTH * (1 + silu),
                grouped(layout, silu),
                key=("groups", (layout, silu)),
                compare=assert_all_close_or_tiny_diff if silu else assert_equal,
            )
    for layout in "column", "packed":
        yield Case(f"dequantize 1 x 128, {layout}", WIDTH, cuquant.dequantize, grouped(layout, False))


def transform(order, width, label="", **options):
    function = getattr(cuquant, f"hadamard_transform_{order}n" if order > 1 else "hadamard_transform")
    name = f"Hadamard {width}" + f" ({order}n)" * (order > 1) + label
    return Case(name, width, partial(function, scale=width**-0.5), compare=assert_near, **options)


def transforms():
    for order in 1, 12, 20, 28, 40:
        for log in range(5, 16) if order == 1 else range(2, 11):
            yield transform(order, order << log, key=("hadamard", order))


def rotations():
    def case(label, width, block=None, **options):
        call = partial(cuquant.rotate, rotation=Rotation(block, seed=0), **options)
        return Case(
            f"rotate {label}",
            width,
            call,
            compare=assert_near,
            key=("rotate", block or width) * (not options),
            least_rows=block if "axis" in options else 1,
        )

    for block in 32, 128:
        yield case(f"in blocks of {block}", WIDTH, block)
    for width in MODEL_WIDTHS:
        yield case(f"{width} (order {order_of(width)})", width)
    for width in 4096, 7168, 11008, 14336:
        yield case(f"{width}, inverse", width, inverse=True)
    yield case("65536", 65536)
    for block in 32, 128, 1024, 2048, 4096:
        yield case(f"in blocks of {block}, axis=0", WIDTH, block, axis=0)


def fused():
    def cast(block, **options):
        return partial(cuquant.quantize, rotation=Rotation(block, seed=0), **options)

    near = {"compare": assert_all_close_or_tiny_diff}
    for block in 32, 64, 128, 256, 4096, 7168, 11008, 14336:
        width = max(block, WIDTH * (block <= 256))
        yield Case(f"FP8, rotation of {block}", width, cast(block), key=("fused", block), **near)
    yield Case("FP8 row, rotation of 4096", 4096, cast(4096, scheme="fp8_row"), **near)
    yield Case("FP8, SiLU, rotation of 128", 2 * WIDTH, cast(128, activation="silu_and_mul"), **near)
    for scheme, block, reads in ("mxfp4", 32, 1), ("nvfp4", 16, 2):
        name = f"{scheme.upper()}, rotation of {block}"
        yield Case(name, WIDTH, cast(block, scheme=scheme), reads=reads, compare=assert_mostly_equal)
    yield Case("FP8 128 x 128, rotation of 128", WIDTH, cast(128, scheme="fp8_block"), **near)
    for scheme, block, options in [
        ("fp8", 128, {}),
        ("mxfp8", 32, {}),
        ("mxfp4", 32, {}),
        ("nvfp4", 16, {}),
        ("nvfp4", 16, {"stochastic_seed": 1}),
        ("nvfp4", 128, {"stochastic_seed": 1}),
    ]:
        name = f"{scheme.upper()}{', stochastic' * len(options)}, rotation of {block}, axis=0"
        call = cast(block, scheme=scheme, axis=0, **options)
        yield Case(name, WIDTH, call, reads=1 + (scheme == "nvfp4"), compare=assert_mostly_equal)
    for scheme, block in ("mxfp4", 32), *(("fp8", block) for block in (128, 4096, 7168, 14336)):
        name, width = f"dequantize {scheme.upper()}, rotation of {block}", max(block, WIDTH * (block <= 256))
        yield Case(name, width, cuquant.dequantize, cast(block, scheme=scheme), compare=assert_near)


def microscaling():
    casts = {name.upper(): partial(cuquant.quantize, scheme=name) for name in ("mxfp8", "mxfp4", "nvfp4")}
    casts["NVFP4, given scale"] = partial(casts["NVFP4"], tensor_scale=GIVEN_SCALE)
    for name, cast in casts.items():
        reads = 2 if name == "NVFP4" else 1
        yield Case(name, WIDTH, cast, reads=reads, key=("microscaling", name))
        yield Case(f"{name}, swizzled", WIDTH, partial(cast, layout="swizzled"), reads=reads)
        yield Case(f"{name}, stochastic", WIDTH, partial(cast, stochastic_seed=1), reads=reads)
    for name in "MXFP8", "MXFP4", "NVFP4":
        yield Case(f"dequantize {name}", WIDTH, cuquant.dequantize, casts[name])
        yield Case(
            f"dequantize {name}, swizzled", WIDTH, cuquant.dequantize, partial(casts[name], layout="swizzled")
        )
    for name, element in ("MXFP8", "e4m3"), ("MXFP4", "e2m1"):
        yield Case(f"{name}, 32 x 1", WIDTH, partial(cuquant.quantize, scheme=Scheme(element, (32, 1), "mx")))
    yield Case("FP8 1 x 128, stochastic", WIDTH, partial(cuquant.quantize, stochastic_seed=1))
    yield Case("MXFP4, odd width", WIDTH - 1, casts["MXFP4"])


def integers():
    casts = {name.upper(): partial(cuquant.quantize, scheme=name) for name in ("int4", "uint4")}
    for name in "int4", "uint4":
        casts[f"{name.upper()} 1 x 32"] = partial(cuquant.quantize, scheme=Scheme(name, (1, 32), "float16"))
    for name, cast in casts.items():
        yield Case(name, WIDTH, cast)
    for name, cast in casts.items():
        yield Case(f"dequantize {name}", WIDTH, cuquant.dequantize, cast)
    for name, reads in ("int4", 1), ("uint4", 1), ("mxfp4", 1), ("nvfp4", 2):
        search = partial(cuquant.quantize, scheme=name, search=True)
        yield Case(f"{name.upper()}, search", WIDTH, search, reads=reads, compare=assert_mostly_equal)


def awkward():
    """Odd widths, views that start one element off a vector, and weights stored as (in, out)."""

    def misaligned(x):
        return x[:, 1:-15]

    for name, block in BLOCKS.items():
        reads = 1 if block else 2
        yield Case(f"FP8 {name}, odd width", WIDTH - 1, quantizer(block), reads=reads)
        yield Case(f"FP8 {name}, misaligned", WIDTH + 16, quantizer(block), misaligned, reads)
        yield Case(f"dequantize {name}, odd width", WIDTH - 1, cuquant.dequantize, quantizer(block))
    yield Case("FP8 1 x 128, axis=0", WIDTH, quantizer((1, 128), axis=0))
    yield Case("dequantize 1 x 128, axis=0", WIDTH, cuquant.dequantize, quantizer((1, 128), axis=0))
    for order, width in (1, 127), (1, 1023), (1, 4095), (1, 4097), (28, 7167):
        yield transform(order, width, ", odd width")
    misaligned_transform = transform(1, 4096, ", misaligned")
    yield Case(
        misaligned_transform.name, 4096 + 16, misaligned_transform.call, misaligned, compare=assert_near
    )
