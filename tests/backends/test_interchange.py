"""Other libraries' arrays, through DLPack, and `Quantized.to`."""

import itertools
from unittest import mock

import array_api_strict as strict
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import cuquant
from cuquant import Quantized, Scheme, dequantize, quantize, to_numpy
from cuquant._backends import backend_of
from cuquant._backends.xla import Xla
from cuquant.testing import assert_equal

from ..support import targets
from ..support.checks import assert_same_bits, assert_same_quantized, normal


def test_a_host_producer_is_taken_with_no_copy():
    x = normal((4, 256), np.float32)
    theirs = strict.from_dlpack(x)
    assert np.shares_memory(x, to_numpy(theirs))
    assert_same_quantized(quantize(x, axis=0), q := quantize(x=theirs, axis=0))
    assert type(q.codes) is np.ndarray
    assert_same_bits(
        cuquant.per_token_group_quant_8bit(x, 64)[0], cuquant.per_token_group_quant_8bit(theirs, 64)[0]
    )
    for function in cuquant.hadamard_transform, cuquant.fake_quantize, cuquant.ceil_to_ue8m0:
        assert type(function(theirs)) is type(theirs)
        assert_equal(function(x), function(theirs))
    out = strict.zeros(x.shape, dtype=strict.float32)
    assert dequantize(q, out=out) is out
    assert_equal(dequantize(q), out)
    made = Quantized(
        strict.ones((1, 4), dtype=strict.int8), strict.ones((1, 1), dtype=strict.float32), "int8"
    )
    assert_equal(1, dequantize(made))


@pytest.mark.parametrize(
    ("device", "dtype", "message"),
    [(1, "torch.bfloat16", "DLPack has no bfloat16"), (10, "float32", "type 10")],
)
def test_what_dlpack_cannot_bring(device, dtype, message):
    class Producer:
        __dlpack__ = None

        def __dlpack_device__(self):
            return device, 0

    Producer.dtype = dtype
    with pytest.raises(TypeError, match=message):
        quantize(Producer())


def test_a_product_has_the_type_of_an_operand_that_is_named():
    a = strict.ones((2, 16), dtype=strict.float32)
    y = cuquant.matmul(a=a, b=quantize(np.ones((3, 16), np.float32), "int8_row").T)
    assert type(y) is type(a)
    np.testing.assert_allclose(np.from_dlpack(y), np.full((2, 3), 16), rtol=1e-6)


def test_a_flax_parameter_stays_in_jax():
    x = normal((4, 128), np.float32)
    parameter = nnx.Param(jnp.asarray(x))
    q = quantize(parameter)
    assert isinstance(q.codes, jax.Array)
    assert_same_quantized(quantize(x), q)
    assert_same_quantized(q, jax.jit(quantize)(parameter))
    assert isinstance(cuquant.rotate(parameter), jax.Array)
    assert isinstance(q @ nnx.Param(jnp.asarray(x.T)), jax.Array)
    assert isinstance(cuquant.matmul(parameter, q.T, bias=nnx.Param(jnp.ones(4))), jax.Array)


def test_mixed_arrays_are_refused():
    with pytest.raises(ValueError, match=r"masked_m must be where x is, in JAX, got an array in NumPy"):
        quantize(jnp.ones((1, 2, 16)), masked_m=strict.ones(1, dtype=strict.int32))


@pytest.fixture
def torch(cupy):
    return pytest.importorskip("torch")


def test_a_gpu_tensor_keeps_the_order_of_its_stream(torch, cupy):
    x = normal((512, 1024))
    source = torch.from_numpy(x.view(np.int16)).view(torch.bfloat16).cuda()
    expected = to_numpy(cuquant.hadamard_transform(cupy.asarray(x)))
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True) as ours:
        quantize(source), cuquant.hadamard_transform(source)
        late = torch.zeros_like(source)
        torch.cuda._sleep(200_000_000)
        late.copy_(source)
        y, q = cuquant.hadamard_transform(late).clone(), quantize(late)
        late.zero_()
        assert not ours.done  # so nothing synchronised
        assert type(y) is torch.Tensor
        assert_same_bits(expected, y)
        assert_same_quantized(quantize(x), q)


def test_float8_tensors_on_a_gpu(torch):
    codes = torch.arange(4.0, device="cuda").to(torch.float8_e4m3fn)
    q = Quantized(codes, torch.ones(1, device="cuda"), "fp8")
    assert q.codes.data.ptr == codes.data_ptr()
    assert_equal(np.arange(4), dequantize(q))


def check_moves(namespaces):
    x, counts = normal((2, 7, 640)), np.array([7, 3], np.int32)
    for scheme, layout in (Scheme("e5m2"), "column"), (Scheme(scale="pow2"), "packed"), ("fp8_tensor", "row"):
        ref = quantize(x, scheme, layout=layout, masked_m=counts)
        for first, second in itertools.product(namespaces, repeat=2):
            q = ref.to(first).to(second)
            assert all(isinstance(array, second.ndarray) for array in (q.codes, q.scales, q.masked_m))
            assert_same_quantized(ref, q)
            assert second is jnp or q.scales.strides == ref.scales.strides
            assert_same_bits(dequantize(ref), dequantize(q))


def test_moves_on_the_host():
    check_moves([np, jnp])
    with pytest.raises(TypeError, match="namespace must be the module numpy"):
        quantize(np.ones(4, np.float32)).to("cupy")


def test_moves_on_a_gpu(cupy):
    targets.get("jaxgpu")
    check_moves([np, jnp, cupy])
    q = quantize(cupy.asarray(normal((8, 256))))
    refuse = {"to_numpy": mock.Mock(side_effect=AssertionError)}
    with mock.patch.multiple(Xla, **refuse), mock.patch.multiple(backend_of(q.codes, "codes"), **refuse):
        back = q.to(jnp).to(cupy)
    assert_same_quantized(q, back)


def test_a_count_beyond_32_bits_stays_clamped_in_jax():
    q = cuquant.quantize(normal((2, 3, 16)), masked_m=np.array([2**32, 1 - 2**32]))
    assert_same_bits(cuquant.dequantize(q), cuquant.dequantize(q.to(jnp)))
