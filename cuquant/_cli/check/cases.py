"""A small case for each kind of kernel. Inputs are made by the reference, so that a fault shows only once."""

from functools import partial
from typing import Any

import numpy as np

from ... import _backends
from ..._api.attention import attention
from ..._api.caches import write_rows
from ..._api.experts import mixture_of_experts
from ..._api.layers import Linear, RmsNorm, linear
from ..._api.matmul import matmul
from ..._api.norm import rms_norm
from ..._api.quantize import dequantize, quantize
from ..._api.quantized import Quantized
from ..._api.rotary import Rotary, rotate_and_cache
from ..._api.rotate import rotate
from ..._api.tokens import Sampling, sample
from ..._formats.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ..._formats.gates import Gate
from ..._formats.rotations import Rotation
from ..._formats.schemes import SCHEMES, factors_of
from ..._models.config import parse_config
from ..._models.layout import tensor_shapes
from ..._models.model import Model
from ..._ops import Feedback
from ..._spec import Array, DType
from .verdicts import Case, Place

_EXACT = 0.0
_FLOAT32_SUMS = 1e-4  # which are added in another order
_ONE_ROUNDING = 1e-2  # a bfloat16 may be the reference's neighbour
_ROUNDED_OPERANDS = 2e-2  # kernels also round what they multiply to 16 bits
_ONE_CODE = 5e-2  # an int8 code may be the reference's neighbour
_SEVERAL_STEPS = 5e-2  # each of which rounds

_MODEL = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
    "dtype": "bfloat16",
}


def _drawn(*shape: int, dtype: DType = BFLOAT16, scheme: str | None = None, seed: int = 0) -> Any:
    """Normal values, in rows of different sizes, so that a scale in the wrong place shows."""
    random = np.random.default_rng([seed, *shape])
    sizes = random.uniform(0.7, 1.4, (*shape[:-1], 1))
    x = (random.standard_normal(shape) * sizes).astype(dtype)
    return quantize(x, scheme) if scheme else x


def _weights(*shape: int, scheme: str | None, dtype: DType = BFLOAT16, seed: int = 1) -> Any:
    """Small enough for a layer's outputs to be as large as its inputs."""
    w = (_drawn(*shape, dtype=FLOAT32, seed=seed) / shape[-1] ** 0.5).astype(dtype)
    return quantize(w, scheme) if scheme else w


def _values(q: Quantized) -> Array:
    """What it stands for, by the reference."""
    return dequantize(q.to(np), FLOAT32, unrotate=False)


def _cast(scheme: str, place: Place) -> list[Array]:
    q = quantize(place.put(_drawn(130, 512)), scheme)
    return [q.codes, q.scales, dequantize(q)]


def _gated_cast(place: Place) -> list[Array]:
    return [_values(quantize(place.put(_drawn(33, 1024)), "int8", activation="silu_and_mul"))]


def _rotation(shape: tuple[int, int], block: int, axis: int, place: Place) -> list[Array]:
    return [rotate(place.put(_drawn(*shape)), Rotation(block, seed=1), axis=axis)]


def _rotated_cast(place: Place) -> list[Array]:
    return [_values(quantize(place.put(_drawn(33, 512)), "int8", rotation=Rotation(128, seed=1)))]


def _norm(place: Place) -> list[Array]:
    x, residual, weight = map(place.put, (_drawn(9, 4096), _drawn(9, 4096, seed=1), _drawn(4096)))
    return [*rms_norm(x, weight, residual=residual)]


def _cache_write(scheme: str | None, place: Place) -> list[Array]:
    cache, entries = place.put(_drawn(40, 2, 128, scheme=scheme)), place.put(_drawn(5, 2, 128))
    written = write_rows(cache, place.put(np.array([7, 39, -1, 0, 21], np.int32)), entries)
    return [_values(written) if isinstance(written, Quantized) else written]


def _product(left: str | DType, right: str | None, rows: int, place: Place) -> list[Array]:
    """`left` is a scheme, or the dtype of plain activations. The last tiles are ragged."""
    scheme, dtype = (left, BFLOAT16) if isinstance(left, str) else (None, left)
    cols, depth = 264, 1024
    a, w = _drawn(rows, depth, dtype=dtype, scheme=scheme), _weights(cols, depth, scheme=right, dtype=dtype)
    return [matmul(place.put(a), place.put(w).T, bias=place.put(_drawn(cols, dtype=dtype)))]


def _product_case(left: str | DType, right: str | None, rows: int, limit: float = _ROUNDED_OPERANDS) -> Case:
    name = f"{left} x {right or left}, {rows} {'row' if rows == 1 else 'rows'}"
    return Case(name, partial(_product, left, right, rows), limit)


def _experts(tokens: int, place: Place) -> list[Array]:
    router = _weights(8, 256, scheme=None)
    gate_up, down = _weights(8, 256, 256, scheme="int4"), _weights(8, 256, 128, scheme="int4")
    x, router, gate_up, down = map(place.put, (_drawn(tokens, 256), router, gate_up, down))
    return [mixture_of_experts(x, router, gate_up, down, top_k=2)]


def _decoding(scheme: str, place: Place) -> list[Array]:
    """Two sequences in shuffled pages, of which one is long enough to be split."""
    pages, page_size = 160, 16
    k, v = (place.put(_drawn(pages, page_size, 1, 128, scheme=scheme, seed=seed)) for seed in (1, 2))
    table = np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(2, -1)
    lengths = np.array([1250, 37], np.int32)
    q = place.put(_drawn(2, 1, 4, 128))
    return [attention(q, k, v, lengths=place.put(lengths), page_table=place.put(table))]


def _prompt(place: Place) -> list[Array]:
    k, v = (place.put(_drawn(1, 200, 1, 128, scheme="fp8_row", seed=seed)) for seed in (1, 2))
    return [attention(place.put(_drawn(1, 150, 2, 128)), k, v)]


def _fused_layer(place: Place) -> list[Array]:
    layer = Linear(place.put(_weights(512, 1024, scheme="int4")))
    norm = RmsNorm(place.put(_drawn(1024)), eps=1e-6)
    x, residual = place.put(_drawn(1, 1024)), place.put(_drawn(1, 256))
    return [linear(x, layer, norm=norm, gate=Gate("silu"), residual=residual)]


def _rotary(place: Place) -> list[Array]:
    k, v = (place.put(_drawn(2, 16, 1, 64, seed=seed)) for seed in (1, 2))
    rotary = Rotary(place.put(np.geomspace(1, 1e-4, 32, dtype=FLOAT32)))
    qkv, lengths = place.put(_drawn(2, 1, 4 * 64)), place.put(np.array([5, 16], np.int32))
    return [*rotate_and_cache(qkv, k, v, lengths, rotary)]


def _sampling(place: Place) -> list[Array]:
    batch = 4
    settings = Sampling.on_host(batch, temperature=0.8, top_k=50, top_p=0.9, seed=0)
    logits = place.put(_drawn(batch, 5000, dtype=FLOAT32))
    tokens, lengths = place.put(np.zeros((batch, 1), np.int32)), place.put(np.ones(batch, np.int32))
    return [*sample(logits, Sampling._make(map(place.put, settings)), tokens, lengths)]


class _Tensors(dict[str, Array]):
    config = _MODEL


def _generation(place: Place) -> list[Array]:
    """Rounding may tip a close choice, so this gives each token's share of the reference's best logit."""
    shapes = tensor_shapes(parse_config(_MODEL))
    tensors = _Tensors(
        (name, _weights(*shape, scheme=None, seed=seed) if len(shape) > 1 else np.ones(shape, BFLOAT16))
        for seed, (name, shape) in enumerate(shapes.items())
    )
    prompt = [*range(3, 14)]
    reply = Model(tensors, place.xp, scheme="int4").generate(prompt, 6, stop=())
    logits = Model(tensors, np, scheme="int4").logits([prompt + reply[:-1]])[0, len(prompt) - 1 :]
    return [logits[np.arange(len(reply)), reply] / logits.max(axis=-1)]


def _calibration(place: Place) -> list[Array]:
    """The kernel alone, since `calibrate` also needs cuBLAS and cuSOLVER."""
    columns, scheme = 32, SCHEMES["int4"]
    factor = np.tril(_drawn(columns, columns, dtype=FLOAT32)) / columns + np.eye(columns, dtype=FLOAT32)
    inputs = {"values": place.put(_drawn(columns, 20, dtype=FLOAT32)), "factor": place.put(factor)}
    errors, *_ = _backends.run(Feedback(scheme, factors_of(scheme)), inputs)
    return [errors]


CASES = [
    *(Case(f"casts in {s}", partial(_cast, s), _EXACT) for s in ("fp8", "fp8_tensor", "int4", "nvfp4")),
    Case("a gate and a cast", _gated_cast, _ONE_CODE),
    Case("a rotation of 128", partial(_rotation, (33, 512), 128, -1), _ONE_ROUNDING),
    Case("a rotation of 7168", partial(_rotation, (3, 7168), 7168, -1), _ONE_ROUNDING),
    Case("a rotation down columns", partial(_rotation, (256, 72), 128, 0), _ONE_ROUNDING),
    Case("a rotation and a cast", _rotated_cast, _ONE_CODE),
    Case("a norm", _norm, _ONE_ROUNDING),
    Case("a write to a plain cache", partial(_cache_write, None), _EXACT),
    Case("a write to an fp8_row cache", partial(_cache_write, "fp8_row"), _EXACT),
    # Between them, these reach every product kernel of every GPU, and cuBLAS where that is used.
    *(_product_case(BFLOAT16, "int4", rows) for rows in (1, 16, 100, 260)),
    _product_case(FLOAT16, "nvfp4", 40),
    *(_product_case("fp8", "fp8_block", rows) for rows in (4, 100)),
    _product_case("int8_row", "int8_row", 100, _ONE_ROUNDING),
    _product_case(FLOAT32, None, 20, _FLOAT32_SUMS),
    Case("experts, 1 token", partial(_experts, 1), _SEVERAL_STEPS),
    Case("experts, 40 tokens", partial(_experts, 40), _SEVERAL_STEPS),
    *(
        Case(f"attention, decoding from {s}", partial(_decoding, s), _SEVERAL_STEPS)
        for s in ("fp8_row", "uint4")
    ),
    Case("attention, a prompt", _prompt, _SEVERAL_STEPS),
    Case("calibration's rounding", _calibration, _FLOAT32_SUMS),
    Case("a layer with its norm and gate", _fused_layer, _SEVERAL_STEPS),
    Case("the rotary embedding", _rotary, _ONE_ROUNDING),
    Case("sampling", _sampling, _EXACT),
    Case("a model's steps", _generation, _SEVERAL_STEPS),
]
