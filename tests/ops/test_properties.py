"""The kernels against the reference, on inputs that Hypothesis draws."""

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

import cuquant
from cuquant import Quantized, Scheme
from cuquant._backends import HOST
from cuquant._formats.elements import ELEMENTS
from cuquant._formats.schemes import as_scheme
from cuquant._ops import Cast, Quantize
from cuquant._spec import Spec
from cuquant.testing import assert_close

from ..support import strategies
from ..support.checks import (
    TRANSFORMS,
    assert_same_bits,
    assert_same_quantized,
    check_round_trip,
    check_transform,
)
from ..support.properties import for_all
from ..support.strategies import arrays, laid_out, schemes, shapes, views


@for_all(arrays(), schemes, st.sampled_from([-1, -1, -1, 0, -2]), with_jax=True)
def test_round_trip_equals_the_reference(kernels, x, scheme, axis):
    x = kernels.computable(x)
    check_round_trip(kernels, x, scheme, axis=max(axis, -x.ndim))


@for_all(arrays(), schemes, views, views, views)
def test_out_may_have_any_layout(kernels, x, scheme, codes_view, scales_view, y_view):
    ref = cuquant.quantize(x, scheme)
    scales = np.zeros_like(ref.scales)
    codes = kernels.put(laid_out(np.zeros_like(ref.codes), codes_view))
    scales = kernels.put(laid_out(scales, scales_view) if scales.ndim else scales)
    tensor_scale = None if ref.tensor_scale is None else kernels.put(np.zeros((), np.float32))
    zeros = None if ref.zero_points is None else np.zeros_like(ref.zero_points)
    zeros = zeros if zeros is None else kernels.put(laid_out(zeros, y_view) if zeros.ndim else zeros)
    out = Quantized(codes, scales, scheme, tensor_scale=tensor_scale, zero_points=zeros, width=x.shape[-1])
    assert cuquant.quantize(kernels.put(x), scheme, out=out) is out
    assert_same_quantized(ref, out)
    y = kernels.put(laid_out(np.zeros(x.shape, ref.dtype), y_view))
    assert cuquant.dequantize(out, out=y) is y
    assert_same_bits(cuquant.dequantize(ref), y)


@for_all(
    arrays(),
    st.sampled_from(["e4m3", "e5m2", "int8", "e2m1", "int4"]),
    st.floats(2**-30, 2**30, width=32),
    st.booleans(),
    with_jax=True,
)
def test_given_scale_equals_the_reference(kernels, x, element, scale, on_device):
    x = kernels.computable(x)
    scheme = Scheme(element, None)
    given_scale = kernels.put(np.array([scale], np.float32)) if on_device else scale
    got = cuquant.quantize(kernels.put(x), scheme, tensor_scale=given_scale)
    assert_same_quantized(cuquant.quantize(x, scheme, tensor_scale=scale), got)


@for_all(arrays(shapes(most=20_000)), st.data(), st.booleans(), with_jax=True)
def test_custom_dims_equal_the_reference(kernels, x, data, use_ue8m0):
    x = kernels.computable(x)
    dims = data.draw(st.lists(st.integers(-x.ndim, x.ndim - 1), max_size=3))
    refs = cuquant.per_custom_dims_cast_to_fp8(x, dims, use_ue8m0)
    for ref, got in zip(
        refs, cuquant.per_custom_dims_cast_to_fp8(kernels.put(x), dims, use_ue8m0), strict=True
    ):
        assert_same_bits(ref, got)


@for_all(arrays(shapes(most=20_000)), with_jax=True)
def test_ceil_to_ue8m0_equals_the_reference(kernels, x):
    x = kernels.computable(x)
    assert_same_bits(cuquant.ceil_to_ue8m0(x), cuquant.ceil_to_ue8m0(kernels.put(x)))


@st.composite
def transform_inputs(draw):
    order = draw(st.sampled_from([1, *TRANSFORMS]))
    padded = order << draw(st.integers(0, 15 if order == 1 else 10))
    widths = st.just(padded) | st.integers(padded // 2 + 1, padded)
    return draw(arrays(shapes(widths), kinds=["outliers", "ties", "zeros"])), order


@for_all(transform_inputs(), with_jax=True)
def test_transform_agrees_with_the_reference_and_with_float64(kernels, case):
    x, order = case
    scale = 2**-8
    check_transform(kernels, x, order, scale)
    assert_close(TRANSFORMS[order](x, scale), TRANSFORMS[order](kernels.put(x), scale), verbose=False)


@given(arrays(kinds=strategies.FINITE), schemes)
def test_finite_input_comes_back_finite_and_near(x, scheme):
    q = cuquant.quantize(x, scheme)
    assert np.isfinite(cuquant.dequantize(q).astype(np.float32)).all()
    y, x = cuquant.dequantize(q, np.float32).astype(np.float64), x.astype(np.float64)
    element = ELEMENTS[scheme.element]
    ones = np.full(
        q.codes.shape, {"e2m1": 0x22, "int4": 0x11, "uint4": 0x11}.get(scheme.element, 1), q.codes.dtype
    )
    zeros = None if q.zero_points is None else np.zeros_like(q.zero_points)
    unit = Quantized(
        ones, q.scales, scheme, tensor_scale=q.tensor_scale, zero_points=zeros, width=x.shape[-1]
    )
    # Half a step, but OCP's rule and NVFP4's rounded scales let the largest values saturate.
    relative = max(2.0 ** (-1 - element.mantissa), {"mx": 1 / 4, "nvfp4": 1 / 16}.get(scheme.scale, 0))
    scales = cuquant.dequantize(unit).astype(np.float64)
    absolute = 2.0 ** (element.emin - element.mantissa - 1) * scales
    relative *= not element.is_integer
    # A 16-bit scale that was rounded down, or clipped to float16, leaves the block's range that much short.
    if scheme.scale == "bfloat16":
        absolute += 2**-8 * element.max * scales
    elif scheme.scale == "float16":
        absolute += np.where(scales == 65504, np.inf, element.max * np.maximum(2**-11 * scales, 2**-25))
    assert (abs(y - x) <= np.maximum(relative * abs(x), absolute) + 2**-21 * abs(x) + 2**-149).all()


@for_all(
    arrays(),
    st.sampled_from(
        [
            "fp8_row",
            "fp8_tensor",
            "nvfp4",
            Scheme(block=(None, 1)),
            Scheme("uint4", None),
            Scheme("uint4", (1, None)),
        ]
    ),
    st.booleans(),
)
def test_the_passes_that_shards_take_equal_one_cast(kernels, x, scheme, stochastic):
    x = np.atleast_2d(x)
    assume(x.size)
    cast, there = Quantize(Cast(as_scheme(scheme), seed=1 if stochastic else None)), kernels.put(x)
    first, second = cast.partitioning({"x": Spec.dense(x.shape, x.dtype)}).passes
    (maxima,) = kernels.backend.run(first, {"x": there}, {})
    for ref, got in zip(
        HOST.run(cast, {"x": x}, {}),
        kernels.backend.run(second, {"x": there, "maxima": maxima}, {}),
        strict=True,
    ):
        assert_same_bits(ref, got)
