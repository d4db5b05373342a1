"""The launches that operations plan for a GPU, with no arrays and no compiler."""

from dataclasses import replace

import numpy as np

from cuquant import Gate
from cuquant._formats.dtypes import FLOAT32
from cuquant._formats.gates import ACTIVATIONS
from cuquant._formats.layouts import LAYOUTS
from cuquant._formats.matrices import Transform, order_of
from cuquant._formats.schemes import SCHEMES
from cuquant._launch import Gpu
from cuquant._ops import (
    Attention,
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
from cuquant._ops.layers.linear import FusedProduct
from cuquant._ops.layers.lookup import Lookup
from cuquant._ops.layers.rotary import Destination, RotateHeads
from cuquant._ops.layers.routing import Combine, Route, SortPairs
from cuquant._ops.layers.sampling import Sample
from cuquant._ops.matmul.groupings import DENSE
from cuquant._reference.attention import Scoring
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


def product(gpu, *arguments, **options):
    operation, inputs = multiplying(*arguments, **options)
    return launches(gpu, operation, **inputs)


def layer_launches(gpu, scheme, rows, gate=ACTIVATIONS["silu_and_mul"], n=4096, k=4096):
    """Of a linear layer with a norm, a residual and any gate."""
    operation, inputs = multiplying(None, scheme, rows, n, k)
    around = {"weight": Spec.dense((k,), BF16), "residual": Spec.dense((rows, n // 2 if gate else n), BF16)}
    return launches(gpu, FusedProduct(replace(operation, frozen_b=True), 1e-6, gate), **inputs, **around)


def multiplying(left, right, m, n=4096, k=7168, dtype=BF16, batches=((), ()), grouping=DENSE):
    inputs, readers = {}, []
    for side, scheme, rows in ("a", left, (*batches[0], m)), ("b", right, (*batches[1], n)):
        x, scheme = Spec.dense((*rows, k), dtype), SCHEMES.get(scheme, scheme)
        own = quantizing(scheme).results({"x": x}) if scheme else {"out": x}
        inputs |= {name.replace("out", side): spec for name, spec in own.items()}
        readers.append(scheme and Dequantize(scheme, FLOAT32))
    if grouping.counts:
        inputs[grouping.counts] = Spec.dense(batches[1], np.dtype(np.int32))
    return Matmul(*readers, dtype, dtype, grouping), {**inputs, "bias": Spec.dense((n,), dtype)}


def step_launches(gpu, tokens=2, heads=4, width=64):
    """Of the small kernels in a model's step."""
    dense, int32 = Spec.dense, np.dtype(np.int32)
    hidden, counts = dense((tokens, heads * width), BF16), dense((tokens,), int32)
    table = quantizing("uint4").results({"x": dense((1000, heads * width), BF16)})
    table = {name.replace("out", "table"): spec for name, spec in table.items()}
    yield from launches(gpu, Lookup(Dequantize(SCHEMES["uint4"], FLOAT32), BF16), rows=counts, **table)

    cache = dense((tokens, 16, 1, width), BF16)
    codes, scales = quantizing("fp8_row").results({"x": cache}).values()
    destinations = Destination("k", True, SCHEMES["fp8_row"]), Destination("v", False)
    inputs = {"k": codes, "k.scales": scales, "q_norm": dense((width,), BF16), "lengths": counts}
    inputs |= {"qkv": dense((tokens, 1, heads * width), BF16), "frequencies": dense((width // 2,), FLOAT32)}
    yield from launches(gpu, RotateHeads(1, 16, *destinations, 1.0, q_eps=1e-6), **inputs)

    experts, weights = dense((tokens, 4), int32), dense((tokens, 4), FLOAT32)
    yield from launches(gpu, Route(4, renormalize=True), scores=dense((tokens, 128), FLOAT32))
    yield from launches(gpu, SortPairs(128), experts=experts)
    y = dense((tokens * 4, heads * width), BF16)
    yield from launches(
        gpu, Combine(128), y=y, experts=experts, weights=weights, places=experts, residual=hidden
    )

    inputs = {name: dense((tokens,), FLOAT32) for name in ("temperature", "top_p")}
    inputs |= {"logits": dense((tokens, 1000), FLOAT32), "seeds": dense((tokens, 2), np.dtype(np.uint32))}
    yield from launches(
        gpu, Sample(), top_k=counts, lengths=counts, tokens=dense((tokens, 1), int32), **inputs
    )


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


def attention_launches(gpu, scheme, batch, tokens, keys, rotation=None, dtype=BF16, width=128, **options):
    """Of 32 heads that read 8, in pages of 16."""
    shape, integers = (batch * keys // 16, 16, 8, width), np.dtype(np.int32)
    inputs = {
        "q": Spec.dense((batch, tokens, 32, width), dtype),
        "lengths": Spec.dense((batch,), integers),
        "page_table": Spec.dense((batch, keys // 16), integers),
    }
    arrays = {"": Spec.dense(shape, dtype)}
    if scheme:
        arrays = {name[3:]: spec for name, spec in quantizing(scheme).results({"x": arrays[""]}).items()}
    inputs |= {cache + name: spec for cache in "kv" for name, spec in arrays.items()}
    reader = scheme and Dequantize(SCHEMES[scheme], FLOAT32)
    return launches(gpu, Attention(Scoring(0.1, **options), reader, reader, rotation, rotation), **inputs)
