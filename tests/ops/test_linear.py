"""Linear layers with the steps around them, against those steps one by one."""

import jax
import numpy as np
import pytest

import cuquant
from cuquant import Gate, Rotation, quantize, to_numpy
from cuquant._api.layers import Linear, RmsNorm, feed_forward, gated, linear
from cuquant._ops.matmul.few_rows import Pipeline, WarpLayout
from cuquant._ops.matmul.tilings import TileConfig

from ..support.checks import BF16, assert_same_bits, normal
from ..support.plans import gpu_of, layer_launches
from ..support.products import exact, placed, tiled, uneven
from .test_few_rows import laid_out
from .test_gates import GPT_OSS

SILU, EPS = Gate(), 1e-5


def layer_of(shape, scheme, dtype=BF16, seed=0, bias=True, **options):
    weight = (uneven(shape, np.float32, seed) * (4 * shape[-1]) ** -0.5).astype(dtype)
    weight = quantize(weight, scheme, **options) if scheme else weight
    return Linear(weight, normal(shape[:-1], dtype, seed + 1) if bias else None)


def there(target, value):
    """A layer, a norm or an array on a target, with any quantized weights frozen."""
    if isinstance(value, list):
        return [there(target, part) for part in value]
    if isinstance(value, tuple):
        return type(value)(*(there(target, field) for field in value))
    if isinstance(value, cuquant.Quantized):
        return placed(target, value).freeze()
    return target.put(value) if isinstance(value, np.ndarray) else value


def normalized(x, norm):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.eps) * exact(norm.weight) if norm else x


def through(x, layer, gate=None):
    """In float64."""
    parts = layer if isinstance(layer, list) else [layer]
    y = np.concatenate([x @ exact(w).T + (0 if bias is None else exact(bias)) for w, bias in parts], axis=-1)
    if gate is None:
        return y
    g, up = (y[..., ::2], y[..., 1::2]) if gate.interleaved else np.split(y, 2, axis=-1)
    limit = gate.limit or np.inf
    g, up = np.minimum(g, limit), np.clip(up, -limit, limit)
    return g / (1 + np.exp(-gate.alpha * g)) * (up + gate.beta)


def assert_rows_close(got, want, error=0.012):
    """A few roundings to bfloat16 cost under 1% of a row. No single value may be far off either."""
    got = to_numpy(got).astype(np.float64)
    assert got.shape == want.shape
    size = np.sqrt((want**2).mean(-1, keepdims=True))
    np.testing.assert_array_less(np.sqrt(((got - want) ** 2).mean(-1, keepdims=True)), error * size)
    np.testing.assert_array_less(abs(got - want), 8 * error * (size + abs(want)))


def check_linear(target, x, layer, gate=None, normalizes=True, adds=True, error=0.012):
    norm = RmsNorm(uneven(x.shape[-1:], x.dtype, 5), EPS) if normalizes else None
    want = through(normalized(exact(x), norm), layer, gate)
    residual = normal(want.shape, x.dtype, 6) if adds else None
    x, layer, norm, stream = (there(target, value) for value in (x, layer, norm, residual))
    got = linear(x, layer, norm=norm, gate=gate, residual=stream)
    assert got.dtype == x.dtype
    assert_rows_close(got, want + exact(residual) if adds else want, error)


@pytest.mark.with_jax
@pytest.mark.sampled("cpu75", "gpu75", "jax", "jaxcpu90")
@pytest.mark.parametrize(
    ("scheme", "rows", "shape", "gate"),
    [
        (None, 1, (70, 576), None),
        (None, 4, (140, 200), SILU),
        (None, 2, (66, 131), SILU),
        ("fp8_block", 2, (384, 640), SILU),
        ("fp8_row", 1, (140, 328), SILU),
        ("int4", 1, (100, 1536), SILU),
        ("int4", 3, (100, 512), None),
        ("mxfp4", 1, (92, 352), GPT_OSS),
        ("nvfp4", 13, (172, 512), GPT_OSS),
        ("uint4", 20, (76, 256), SILU),
    ],
)
def test_every_step_at_any_row_count(kernels, scheme, rows, shape, gate):
    check_linear(kernels, uneven((rows, shape[1])), layer_of(shape, scheme), gate)


@pytest.mark.sampled("cpu75", "gpu75")
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("scheme", [None, "int4"])
def test_other_dtypes(kernels, scheme, dtype):
    check_linear(kernels, uneven((2, 1, 256), dtype), layer_of((48, 256), scheme, dtype), SILU)


@pytest.mark.parametrize("cols", [13, 27])
def test_a_tile_of_odd_width_keeps_each_gate_with_its_up(kernels, cols):
    with laid_out(kernels, WarpLayout(Pipeline(16, 2, 128), cols, k_warps=1)):
        x, layer = uneven((16, 256), np.float16), layer_of((150, 256), "int8_row", np.float16)
        check_linear(kernels, x, layer, SILU, normalizes=False)


@pytest.mark.parametrize("place", ["cpu90", "gpu"])
@pytest.mark.parametrize(
    ("scheme", "dtype", "tiles"),
    [
        ("fp8_block", BF16, TileConfig(256, swap_ab=False, multicast_ctas=2)),
        (None, np.float16, TileConfig(256, swap_ab=False)),
        ("fp8_row", np.float32, TileConfig(160, swap_ab=False, splits=2)),
        ("int4", BF16, TileConfig(64, swap_ab=True)),
    ],
)
def test_hoppers_kernel_adds_a_residual(place, scheme, dtype, tiles):
    """It must give the bits of a sum that follows the product."""
    with tiled(place, tiles) as target:
        x, layer = target.put(uneven((150, 512), dtype)), there(target, layer_of((296, 512), scheme, dtype))
        residual = normal((150, 304), dtype)
        got = linear(x, layer, residual=target.put(residual)[:, 8:])
        assert_same_bits(to_numpy(linear(x, layer)) + residual[:, 8:], got)


def test_a_residual_that_is_not_aligned(anywhere):
    check_linear(anywhere, uneven((20, 128)), layer_of((37, 128), "int4"))


def test_the_last_tokens_of_a_batch_give_float32_logits(anywhere):
    x, layer, norm = uneven((2, 3, 128)), layer_of((97, 128), None, bias=False), RmsNorm(normal(128), EPS)
    got = linear(anywhere.put(x)[:, -1], there(anywhere, layer), norm=there(anywhere, norm), dtype=np.float32)
    assert got.dtype == np.float32
    assert_rows_close(got, through(normalized(exact(x[:, -1]), norm), layer))


def test_a_row_of_zeros_and_a_nan_stay_in_their_rows(anywhere):
    x = normal((3, 128))
    x[0], x[1, 5] = 0, np.nan
    layer, norm = layer_of((32, 128), None, bias=False), RmsNorm(normal(128), EPS)
    got = exact(linear(anywhere.put(x), there(anywhere, layer), norm=there(anywhere, norm)))
    assert not got[0].any()
    assert np.isnan(got[1]).all()
    assert np.isfinite(got[2]).all()


def test_a_rotation_of_the_weights_comes_after_the_norm(anywhere):
    check_linear(anywhere, uneven((1, 256)), layer_of((64, 256), "int8", rotation=Rotation(64, 1)), SILU)


def test_layers_side_by_side(library):
    parts = [layer_of((48, 128), "nvfp4", seed=seed) for seed in (0, 2)]
    check_linear(library, uneven((2, 128)), parts, SILU)


def feed_forward_case(target, scheme, rows):
    layers = layer_of((512, 128), scheme), layer_of((128, 256), scheme, seed=2)
    return [there(target, value) for value in (uneven((1, rows, 128)), *layers, RmsNorm(normal(128), EPS))]


def test_feed_forward(anywhere):
    x, gate_up, down, norm = feed_forward_case(anywhere, "fp8_block", 2)
    want = through(through(normalized(exact(x), norm), gate_up, SILU), down) + exact(x)
    assert_rows_close(feed_forward(x, gate_up, down, SILU, norm=norm, residual=x), want)


@pytest.mark.parametrize(("scheme", "of_inputs"), [("fp8_block", "fp8"), ("int8_row", "int8")])
def test_many_rows_multiply_codes(anywhere, scheme, of_inputs):
    x, gate_up, down, norm = feed_forward_case(anywhere, scheme, 40)
    codes = cuquant.rms_norm(x, norm.weight, eps=EPS, scheme=of_inputs)
    codes = quantize(cuquant.matmul(codes, gate_up.weight.T, bias=gate_up.bias), of_inputs, activation=SILU)
    want = through(exact(codes), down) + exact(x)
    assert_rows_close(feed_forward(x, gate_up, down, SILU, norm=norm, residual=x), want, 0.005)


@pytest.mark.parametrize("gate", [SILU, GPT_OSS], ids=["halves", "interleaved"])
@pytest.mark.parametrize("cols", [8, 48, 1030])
def test_a_plain_gate(anywhere, gate, cols):
    x = normal((2, 3, cols)) * BF16.type(4)
    assert_rows_close(gated(anywhere.put(x), gate), through(exact(x), Linear(np.eye(cols)), gate))


def test_no_rows(anywhere):
    layer = there(anywhere, layer_of((32, 64), "int4"))
    assert linear(anywhere.put(normal((0, 2, 64))), layer, gate=SILU).shape == (0, 2, 16)


def test_inner_widths_shard(in_jax):
    """Each device has its own gates and ups, and adds its part of the result."""
    devices = jax.devices(in_jax.device.platform)[:2]
    mesh, spec = jax.make_mesh((len(devices),), ("model",), devices=devices), jax.P
    x, norm = uneven((1, 128)), RmsNorm(normal(128), EPS)
    gate_up, down = layer_of((512, 128), "int4", bias=False), layer_of((128, 256), "int4", seed=2, bias=False)

    def on_shard(x, weight, first, second):
        y = feed_forward(x, Linear(first), Linear(second), GPT_OSS, norm=RmsNorm(weight, EPS))
        return jax.lax.psum(y, "model")

    layouts = spec(), spec(), spec("model"), spec(None, "model")
    arrays = x, norm.weight, gate_up.weight, down.weight
    shards = [jax.device_put(a, jax.NamedSharding(mesh, s)) for a, s in zip(arrays, layouts, strict=True)]
    got = jax.jit(jax.shard_map(on_shard, mesh=mesh, in_specs=layouts, out_specs=spec()))(*shards)
    assert_rows_close(got, through(through(normalized(exact(x), norm), gate_up, GPT_OSS), down))


@pytest.mark.parametrize(
    ("scheme", "rows", "gate", "kernels_used"),
    [
        ("int4", 1, SILU, ["few_rows"]),
        ("fp8_block", 2, SILU, ["few_rows"]),
        ("fp8_block", 16, SILU, ["rms_norm", "few_rows"]),
        ("int4", 64, None, ["rms_norm", "hopper"]),
        ("int4", 64, SILU, ["rms_norm", "hopper", "gate_and_add"]),
    ],
)
def test_steps_are_fused_where_a_kernel_can(scheme, rows, gate, kernels_used):
    assert [launch.kernel.name for launch in layer_launches(gpu_of(90), scheme, rows, gate)] == kernels_used


@pytest.mark.parametrize(
    ("layer", "options", "error", "message"),
    [
        (Linear(normal((8, 32))), {}, ValueError, "width 64"),
        (Linear(normal((8, 64)), normal(7)), {}, ValueError, "bias"),
        (Linear(quantize(normal((8, 64)), axis=0)), {}, ValueError, "last axis"),
        (Linear(normal((7, 64))), {"gate": SILU}, ValueError, "even"),
        (Linear(normal((8, 64))), {"norm": RmsNorm(normal(8), EPS)}, ValueError, "weight"),
        (Linear(normal((8, 64))), {"residual": normal((2, 4))}, ValueError, "residual"),
        (Linear(normal((8, 64))), {"residual": normal((2, 8), np.float32)}, TypeError, "residual"),
    ],
)
def test_bad_arguments(layer, options, error, message):
    with pytest.raises(error, match=message):
        linear(normal((2, 64)), layer, **options)
