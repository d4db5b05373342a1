"""The launches that operations plan for a GPU, with no arrays and no compiler."""

import numpy as np

from cuquant import Gate
from cuquant._formats.dtypes import FLOAT32
from cuquant._formats.gates import ACTIVATIONS
from cuquant._formats.layouts import LAYOUTS
from cuquant._formats.matrices import Transform, order_of
from cuquant._formats.schemes import SCHEMES
from cuquant._launch import Gpu
from cuquant._ops import (
    Cast,
    Dequantize,
    FakeQuantize,
    Hadamard,
    Matmul,
    Quantize,
    RmsNorm,
    planned,
)
from cuquant._ops.cast.cast import Prologue, ScaleChoice
from cuquant._ops.cast.norm import Norm
from cuquant._ops.matmul.groupings import DENSE
from cuquant._spec import Spec

from .checks import BF16

FLOAT16 = np.dtype(np.float16)
SHARED_KB = {75: 64, 80: 163, 89: 99, 90: 227, 100: 227, 120: 99}


def gpu_of(arch):
    return Gpu(arch, 100, SHARED_KB[arch] * 1024)


def launches(gpu, operation, x=None, **inputs):
    inputs = {"x": x, **inputs} if x else inputs
    return planned(operation, gpu, inputs | operation.results(inputs)).launches


def quantizing(scheme, layout="row", order=None, seed=None, choice=None, **prologue):
    cast = Cast(SCHEMES.get(scheme, scheme), Prologue(**prologue), choice or ScaleChoice(), seed)
    return Quantize(cast, LAYOUTS[layout], order)


def round_trip(gpu, scheme, x, layout="row", gated=False, masked=False, block=None, seed=None):
    mask = {"masked_m": Spec.dense(x.shape[:-2], np.dtype(np.int64))} if masked else {}
    transform = block and Transform(order_of(block), block, seed=1)
    gate = ACTIVATIONS["silu_and_mul"] if gated else None
    there = quantizing(scheme, layout, gate=gate, seed=seed, transform=transform)
    results = {name.removeprefix("out."): spec for name, spec in there.results({"x": x, **mask}).items()}
    back = Dequantize(
        scheme, x.dtype, LAYOUTS[layout], transform=block and transform._replace(transposed=True)
    )
    return launches(gpu, there, x, **mask) + launches(gpu, back, **results, **mask)


def product(gpu, left, right, m, n=4096, k=7168, dtype=BF16, batches=((), ()), grouping=DENSE):
    inputs, readers = {}, []
    for side, scheme, rows in ("a", left, (*batches[0], m)), ("b", right, (*batches[1], n)):
        x, scheme = Spec.dense((*rows, k), dtype), SCHEMES.get(scheme, scheme)
        own = quantizing(scheme).results({"x": x}) if scheme else {"out": x}
        inputs |= {name.replace("out", side): spec for name, spec in own.items()}
        readers.append(scheme and Dequantize(scheme, FLOAT32))
    if grouping.counts:
        inputs[grouping.counts] = Spec.dense(batches[1], np.dtype(np.int32))
    return launches(gpu, Matmul(*readers, dtype, dtype, grouping), **inputs, bias=Spec.dense((n,), dtype))


def down_columns(block):
    return Hadamard(Transform(order_of(block), block, seed=1), 1.0, order=(1, 0))


def producers(gpu, rows, width):
    x, norm = Spec.dense((rows, width), BF16), Norm(1e-6, 1.0)
    narrow, wide = (Transform(order_of(block), block, seed=1) for block in (128, width))
    more = {"weight": Spec.dense((width,), FLOAT32), "residual": x}
    yield from launches(gpu, RmsNorm(norm), x, **more)
    for transform in narrow, wide:
        yield from launches(gpu, quantizing("fp8", norm=norm, transform=transform), x, **more)
    yield from launches(gpu, quantizing("fp8", gate=Gate("gelu", 7, beta=1, interleaved=True)), x)
    yield from launches(gpu, FakeQuantize(quantizing("fp8", transform=narrow).cast, unrotate=True), x)
