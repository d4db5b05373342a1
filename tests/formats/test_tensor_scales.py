"""The one scale of a whole array: what zeros get, and what a bad given one does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cuquant import Quantized, Scheme, dequantize, fake_quantize, quantize, to_numpy, write_rows

from ..support.checks import assert_same_bits, normal, values

BAD_SCALES = [0.0, -0.5, np.inf, np.nan]


@pytest.mark.parametrize(
    ("scheme", "error"),
    [
        ("fp8_tensor", 0.04),
        ("nvfp4", 0.12),
        (Scheme("e5m2", None, "mx"), 0.08),
        (Scheme("uint4", None, "bfloat16"), 0.2),
    ],
    ids=str,
)
def test_a_cache_made_from_zeros_keeps_what_is_written(anywhere, scheme, error):
    x = 2 * normal((2, 128), np.float32)
    cache = quantize(anywhere.put(np.zeros((8, 128), np.float32)), scheme)
    assert to_numpy(cache.tensor_scale if scheme == "nvfp4" else cache.scales).astype(np.float32) == 1
    found = values(write_rows(cache, anywhere.put(np.int32([0, 1])), anywhere.put(x)))
    assert np.linalg.norm(found[:2] - x) < error * np.linalg.norm(x)
    assert not found[2:].any()


@pytest.mark.parametrize("scheme", ["fp8_tensor", "nvfp4"])
def test_zeros_have_the_same_scale_under_vmap(in_jax, scheme):
    x = normal((2, 4, 32), np.float32) * np.float32([0, 1])[:, None, None]
    stacked = jax.vmap(lambda entry: quantize(entry, scheme))(in_jax.put(x))
    name = "tensor_scale" if scheme == "nvfp4" else "scales"
    separate = np.stack([getattr(quantize(entry, scheme), name) for entry in x])
    assert_same_bits(separate, getattr(stacked, name))


def test_a_bad_scale_in_the_other_byte_order_is_refused():
    with pytest.raises(ValueError, match="tensor_scale must be positive"):
        quantize(np.ones((2, 16), np.float32), "nvfp4", tensor_scale=np.array(-1, ">f4"))


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize("scale", BAD_SCALES)
def test_a_bad_scale_on_the_host_is_refused(xp, scale):
    with jax.default_device(jax.devices("cpu")[0]):
        x, scale = xp.ones((2, 16), np.float32), xp.asarray(np.float32(scale))
        for cast in quantize, fake_quantize:
            with pytest.raises(ValueError, match="tensor_scale must be positive"):
                cast(x, "nvfp4", tensor_scale=scale)
        cache = Quantized(quantize(x, "fp8_tensor").codes, scale, "fp8_tensor")
        with pytest.raises(ValueError, match="positive and finite tensor scale"):
            write_rows(cache, xp.arange(2), x)


@pytest.mark.with_jax
@pytest.mark.parametrize("scheme", ["fp8_tensor", "nvfp4"])
def test_a_bad_scale_on_a_device_gives_nan(kernels, scheme):
    def round_trip(x, scale):
        return dequantize(quantize(x, scheme, tensor_scale=scale))

    run = jax.jit(round_trip) if "jax" in kernels.name else round_trip
    for scale in BAD_SCALES:
        y = run(kernels.put(normal((2, 16), np.float32)), kernels.put(np.float32([scale])))
        assert np.isnan(to_numpy(y)).all()
