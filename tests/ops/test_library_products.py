"""Large products by the platform's library, as on compute capability 10.x. These places force that path."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cuquant import Gate, Model, _backends, matmul, to_numpy
from cuquant._api.layers import Linear, RmsNorm, linear
from cuquant._launch import LibraryProduct
from cuquant._ops import planned
from cuquant._ops.matmul.groupings import GROUPED, MASKED
from cuquant._ops.matmul.library import LEAST_ROWS

from ..models.makers import random_ids, tensors_of
from ..models.test_generation import shortfalls
from ..support import plans, targets
from ..support.checks import BF16, assert_same_bits, normal
from ..support.products import assert_product, exact, mT, operand, placed

F16, F32 = np.dtype(np.float16), np.dtype(np.float32)
M, N, K = LEAST_ROWS, LEAST_ROWS + 8, 128
STRIDED, JAX = ["cpulibrary", "gpulibrary"], ["jaxcpulibrary", "jaxgpulibrary"]


def places(names):
    return pytest.mark.parametrize("place", names, indirect=True)


@pytest.fixture
def place(request):
    with targets.get(request.param).active() as target:
        yield target


def steps(*product, prefers_library=True, **options):
    operation, inputs = plans.multiplying(*product, **options)
    del inputs["bias"]
    gpu = plans.gpu_of(100)._replace(prefers_library=prefers_library)
    plan = planned(operation, gpu, inputs | operation.results(inputs))
    return ["library" if isinstance(step, LibraryProduct) else step.kernel.name for step in plan.steps]


def assert_rounded_once(got, a, b, bias=None):
    """The reference is the product of the operands as they were rounded, so only float32's noise is left."""
    working = F16 if F16 in (a.dtype, b.dtype) else BF16
    rounded = [exact(x).astype(F32).astype(working) for x in (a, b)]
    assert_product(got, *rounded, None if bias is None else to_numpy(bias))


def test_large_products_take_no_step_beyond_dequantizing():
    assert steps(None, None, 256) == ["library"]
    assert steps(None, "int4", 256) == ["dequantize", "library"]
    assert steps("fp8", "fp8_block", 4096) == ["dequantize", "dequantize", "library"]
    assert steps("fp8_block", "nvfp4", 128, batches=((2,), ())) == ["dequantize", "dequantize", "library"]


@pytest.mark.parametrize(
    ("product", "options"),
    [
        ((None, "int4", 255), {}),
        ((None, "int4", 4096), {"n": 255}),
        ((None, "int4", 4096), {"prefers_library": False}),
        ((None, None, 4096), {"k": 0}),
        ((None, None, 4096), {"dtype": F32}),
        (("int8_row", "int8_row", 4096), {}),  # whose sums are exact
        ((None, "int4", 4096), {"batches": ((2,), (2,))}),
        ((None, "int4", 4096), {"batches": ((), (1,)), "grouping": GROUPED}),
        ((None, None, 4096), {"batches": ((1,), (1,)), "grouping": MASKED}),
    ],
)
def test_other_products_go_straight_to_our_kernels(product, options):
    found = steps(*product, **options)
    assert found
    assert not {"library", "dequantize"} & {*found}


@places(STRIDED + JAX)
@pytest.mark.parametrize(
    ("left", "right", "working", "bias_dtype", "dtype", "n", "k"),
    [
        (None, "int4", BF16, None, BF16, N, K),
        ("fp8", "fp8_block", BF16, F32, BF16, N, K),
        (None, "int4", BF16, BF16, F32, N, K),
        (None, None, F16, None, F16, N + 1, K + 3),
        (None, None, BF16, None, F16, N, K),
    ],
)
def test_products_are_rounded_once(place, left, right, working, bias_dtype, dtype, n, k):
    a, b = operand(place, (2, M // 2, k), left, working), mT(operand(place, (n, k), right, working))
    bias = bias_dtype and place.put(30 * normal((n,), F32).astype(bias_dtype))
    got = matmul(a, b, bias=bias, dtype=dtype)
    assert got.dtype == dtype
    assert_rounded_once(got, a, b, bias)


@places(["gpulibrary", "jaxgpulibrary"])
def test_a_sum_that_is_worth_splitting_stays_in_float32(place):
    a, b = operand(place, (M, 1 << 15), None), mT(operand(place, (M, 1 << 15), None, seed=1))
    got = to_numpy(matmul(a, b))
    want = exact(a) @ exact(b)
    np.testing.assert_array_less(abs(got.astype(float) - want), 2**-8 * abs(want) + 2e-4 * want.std())
    assert_same_bits(got, matmul(a, b))


@places(STRIDED + JAX)
def test_overflow_is_infinite_and_nan_keeps_to_its_row(place):
    a = np.full((M, K), 100, BF16)
    a[3, 5] = np.nan
    got = to_numpy(matmul(place.put(a), mT(place.put(np.full((N, K), 100, BF16))), dtype=F16))
    assert np.isnan(got[3]).all()
    assert np.isposinf(np.delete(got, 3, 0)).all()


@places(STRIDED)
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :, :N],
        lambda x: x[:, :, 1 : N + 1],
        lambda x: x[::-1, :, ::2],
        lambda x: x.reshape(2, M, N)[:, : M // 2],
        lambda x: x.reshape(2, 2 * N, M // 2)[:, :N].swapaxes(1, 2),
    ],
)
def test_out_may_have_any_strides(place, view):
    a, b = operand(place, (2, M // 2 + 8, K), None)[:, 8:], mT(operand(place, (N, K), "int4"))
    whole = place.put(np.zeros((2, M // 2, 2 * N), BF16))
    matmul(a, b, out=view(whole))
    result = to_numpy(whole).copy()
    assert_rounded_once(view(result), a, b)
    view(result)[...] = 0
    assert not result.any()


@places(STRIDED + JAX)
@pytest.mark.parametrize("scheme", ["int4", "fp8_row"])
def test_a_fused_layer(place, scheme):
    on_host = targets.get("numpy")
    x, weight = normal((M, K), BF16), operand(on_host, (2 * N, K), scheme)
    arrays = x, weight, normal((2 * N,), BF16), normal((K,), BF16), normal((M, N), BF16)

    def layer(x, weight, bias, norm, residual):
        y = linear(x, Linear(weight, bias), norm=RmsNorm(norm, 1e-6), gate=Gate("silu"), residual=residual)
        return exact(y)

    want, got = layer(*arrays), layer(*(placed(place, array) for array in arrays))
    assert np.linalg.norm(got - want) < 0.01 * np.linalg.norm(want)


@places(JAX)
def test_vmap_and_derivatives_reach_the_dot(place):
    xs, w = operand(place, (4, M // 4, N), None), operand(place, (N, N), "int4")
    forward = jax.jit(jax.vmap(lambda x: matmul(x, w.T)))
    assert "dot_general" in forward.lower(xs).as_text()
    assert_rounded_once(forward(xs), xs, w.T)

    def loss(x):
        return (forward(x).astype(F32) * xs.astype(F32)).sum()

    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("raise"):
        gradient = jax.jit(jax.grad(loss))
        assert gradient.lower(xs).as_text().count("dot_general") >= 1
        assert_rounded_once(gradient(xs), xs, w)


@places(["jaxcpulibrary"])
@pytest.mark.parametrize(("of_a", "of_b"), [(("d", None), (None, None)), ((None, "d"), (None, "d"))])
def test_each_shard_has_a_dot_of_its_own(place, of_a, of_b):
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    a, w = operand(place, (2 * M, K), None), operand(place, (N, K), None)
    with jax.set_mesh(mesh):
        sharded = jax.device_put(a, jax.P(*of_a)), jax.device_put(w, jax.P(*of_b))
        product = jax.jit(lambda a, w: matmul(a, jnp.swapaxes(w, 0, 1)))
        assert "dot_general" in product.lower(*sharded).as_text()
        got = product(*sharded)
    assert_rounded_once(got, a, w.T)


@places(["gpulibrary"])
def test_work_follows_the_stream_and_is_captured(place, cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        source, b = operand(place, (M, 1 << 14), None), mT(operand(place, (N, 1 << 14), "int4"))
        a, bias = cupy.zeros_like(source), place.put(normal((N,), BF16))
        want = to_numpy(matmul(source, b, bias=bias))

        stream.begin_capture()
        replayed = matmul(a, b, bias=bias)
        graph = stream.end_capture()

        busy = cupy.zeros(2**28, np.float32)
        for _ in range(200):
            busy += 1
        a[...] = source
        called = matmul(a, b, bias=bias)
        graph.launch()
        assert not stream.done  # so nothing synchronised
        assert_same_bits(want, called)
        assert_same_bits(want, replayed)


@places(["gpulibrary"])
def test_a_models_prompt_is_called_and_then_replayed(place, cupy):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "max_position_embeddings": 512}
    tensors = tensors_of("llama", dtype="float16", num_hidden_layers=1, **sizes)
    with (
        mock.patch.dict(_backends._CUDA, {0: place.backend}),
        mock.patch.object(place.backend, "multiplier", wraps=place.backend.multiplier) as multiplier,
    ):
        model = Model(tensors, cupy)
        for seed in range(3):
            prompt = random_ids(M - 6, seed=seed).tolist()
            assert shortfalls(tensors, prompt, model.generate(prompt, 2)).max() < 0.1
    assert multiplier.called
