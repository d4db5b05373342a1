"""Products under JAX's transformations, and on 8 simulated devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from cuquant import Quantized, Rotation, matmul, quantize
from cuquant.testing import assert_close

from ..support import targets
from ..support.checks import BF16, normal
from ..support.products import assert_product, exact, operand
from .test_sharding import mesh, mesh_of  # noqa: F401


def close(want, got):
    assert_close(np.asarray(want), got, verbose=False)


def entry(x, index):
    return jax.tree.map(lambda array: array[index], x)


@pytest.mark.parametrize(("m", "n"), [(3, 200), (300, 264)])
def test_a_layer_under_jit(in_jax, m, n):
    x, w, bias = (
        operand(in_jax, (m, 1024), None),
        operand(in_jax, (n, 1024), "fp8_block"),
        in_jax.put(normal(n)),
    )
    y = jax.jit(lambda x, w, bias: matmul(quantize(x), w.T, bias=bias))(x, w, bias)
    assert_product(y, quantize(x), w.T, bias)


@pytest.mark.sampled("jaxcpu90")
@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (0, 0, 0), (None, None, 0)], ids=str)
@pytest.mark.parametrize(("scheme", "rows"), [("fp8", ()), ("fp8_tensor", (2, 3)), ("nvfp4", (3,))], ids=str)
def test_vmap_is_a_loop(in_jax, scheme, rows, axes):
    def layer(x, w, bias):
        return matmul(quantize(x, scheme), quantize(w, scheme).T, bias=bias)

    stacks = [operand(in_jax, (2, *shape), None) for shape in [(*rows, 128), (8, 128), (8,)]]
    mapped = jax.vmap(layer, axes)(*(s if axis == 0 else s[0] for s, axis in zip(stacks, axes, strict=True)))
    for i in range(2):
        x, w, bias = (np.asarray(s[i * (axis == 0)]) for s, axis in zip(stacks, axes, strict=True))
        assert_product(mapped[i], quantize(x, scheme), quantize(w, scheme).T, bias)


def test_vmap_does_not_copy_a_shared_weight():
    w = quantize(jnp.ones((256, 128)), "fp8_block")
    program = str(jax.make_jaxpr(jax.vmap(lambda x, w: quantize(x) @ w.T, (0, None)))(jnp.ones((7, 128)), w))
    assert "[1,256,128]" in program
    assert "[7,256,128]" not in program


def test_scan_takes_a_stack_of_layers(in_jax):
    x, w = operand(in_jax, (4, 128), None), operand(in_jax, (3, 128, 128), "fp8_block")
    _, ys = jax.lax.scan(lambda x, w: (x, quantize(x) @ w.T), x, w)
    assert_product(ys, quantize(x), w.mT)


@pytest.mark.sampled("jaxcpu90")
@pytest.mark.parametrize(
    ("a", "b", "schemes"),
    [
        ((2, 5, 64), (64, 24), (None, "nvfp4")),
        ((64,), (3, 64, 24), (None, "fp8_block")),
        ((2, 5, 64), (64, 24), ("fp8", None)),
        ((2, 1, 5, 64), (3, 64, 24), (None, None)),
    ],
    ids=str,
)
def test_derivatives_are_those_of_the_dequantized_product(in_jax, a, b, schemes):
    rotated = {"axis": -2, "rotation": Rotation(32, 1)} if schemes[1] else {}
    given = [
        operand(in_jax, a, schemes[0], np.float32),
        operand(in_jax, b, schemes[1], np.float32, **rotated),
    ]
    given.append(in_jax.put(normal(24, np.float32)))
    free = {i: x for i, x in enumerate(given) if not isinstance(x, Quantized)}

    def ours(free):
        a, b, bias = (free.get(i, x) for i, x in enumerate(given))
        return matmul(a, b, bias=bias)

    def plain(free):
        a, b, bias = (free.get(i, exact(x).astype(np.float32)) for i, x in enumerate(given))
        return jnp.matmul(a, b, precision="highest") + bias

    def derivatives(function):
        y, forward = jax.jvp(function, [free], [jax.tree.map(lambda x: normal(x.shape, x.dtype, 1), free)])
        return forward, jax.vjp(function, free)[1](normal(y.shape, y.dtype, 2))

    for want, got in zip(
        *map(jax.tree.leaves, (derivatives(plain), jax.jit(lambda: derivatives(ours))())), strict=True
    ):
        assert got.shape == want.shape
        assert np.linalg.norm(got - want) < 4e-3 * np.linalg.norm(want)


def test_a_gradient_has_its_operands_dtype():
    x, w, bias = jnp.ones((3, 32), BF16), quantize(jnp.ones((4, 32))), jnp.ones(4, np.float16)
    dx, dbias = jax.grad(lambda x, b: matmul(x, w.T, bias=b, dtype=np.float32).sum(), (0, 1))(x, bias)
    np.testing.assert_array_equal(dx, np.full((3, 32), 4, BF16), strict=True)
    np.testing.assert_array_equal(dbias, np.full(4, 3, np.float16), strict=True)


def test_gradients_keep_the_range_of_float32(in_jax):
    x, w = (
        in_jax.put(np.ones((4096, 32), np.float16)),
        quantize(in_jax.put(np.full((2, 32), 2**-7, np.float32))),
    )
    dbias = jax.grad(lambda bias: 32 * matmul(x, w.T, bias=bias).astype(np.float32).sum())(jnp.zeros(2))
    np.testing.assert_array_equal(dbias, 2**17)
    dx = jax.grad(lambda x: 2**17 * matmul(x, w.T, dtype=np.float32).sum())(x[:1])
    np.testing.assert_array_equal(dx, 2**11)


def test_codes_have_no_derivative():
    w = quantize(jnp.ones((4, 32)))
    with pytest.raises(TypeError, match="rounding has no derivative"):
        jax.grad(lambda scales: (jnp.ones(32) @ Quantized(w.codes, scales, "fp8").T).sum())(w.scales)


def sharded(function, mesh, *placed):  # noqa: F811
    """The result, and each collective that it took. A Quantized's scales are cut as its codes are."""

    def put(x, spec):
        return jax.tree.map(lambda a: jax.device_put(a, NamedSharding(mesh, spec if a.ndim else P())), x)

    arguments = [put(*each) for each in placed]
    compiled = jax.jit(function).lower(*arguments).compile()
    kinds = "all-gather", "all-reduce", "all-to-all", "collective-permute"
    return compiled(*arguments), [
        kind for kind in kinds for _ in range(compiled.as_text().count(f" {kind}("))
    ]


@pytest.mark.parametrize("schemes", [("fp8", "fp8_block"), (None, "nvfp4"), ("mxfp4", "fp8_tensor")], ids=str)
@pytest.mark.parametrize(
    ("a", "b", "result", "traffic"),
    [
        (P("a"), P("b"), P("a", "b"), []),
        (P(), P(("a", "b")), P(None, ("a", "b")), []),
        (P("b", "a"), P(None, "a"), P("b"), ["all-reduce"]),
        (P(), P("b", "a"), P(None, "b"), ["all-reduce"]),
    ],
    ids=["rows and columns", "columns", "the sum", "the weight alone"],
)
def test_shards_stay_where_they_are(mesh, schemes, a, b, result, traffic):  # noqa: F811
    host = targets.get("numpy")
    x, w, bias = operand(host, (8, 512), schemes[0]), operand(host, (1024, 512), schemes[1]), normal(1024)
    y, took = sharded(lambda x, w, bias: matmul(x, w.T, bias=bias), mesh, (x, a), (w, b), (bias, P()))
    assert_product(y, x, w.T, bias)
    assert took == traffic
    assert y.sharding.is_equivalent_to(NamedSharding(mesh, result), 2)


def test_shards_of_a_stack_of_weights_stay(mesh):  # noqa: F811
    x, w = (operand(targets.get("numpy"), (4, rows, 128), "fp8") for rows in (3, 16))
    y, took = sharded(lambda x, w: x @ w.mT, mesh, (x, P()), (w, P("a")))
    assert_product(y, x, w.mT)
    assert not took


def test_a_sharded_gradient_gathers_no_weight(mesh):  # noqa: F811
    x, w = normal((8, 256), np.float32), operand(targets.get("numpy"), (512, 256), "fp8_block")
    with jax.set_mesh(mesh):
        dx, took = sharded(jax.grad(lambda x, w: (x @ w.T).sum()), mesh, (x, P("b")), (w, P("a")))
    close(np.ones((8, 512)) @ exact(w), dx)
    assert took == ["all-reduce"]


def test_a_weights_gradient_takes_a_sharded_sequence(mesh):  # noqa: F811
    x, w = normal((2, 8, 32), np.float32), normal((32, 4), np.float32)
    with jax.set_mesh(mesh):
        dw, _ = sharded(jax.grad(lambda x, w: matmul(x, w).sum(), 1), mesh, (x, P(None, "b")), (w, P()))
    close(x.reshape(-1, 32).T @ np.ones((16, 4)), dw)


def test_the_gpu_program_is_two_kernels():
    target = targets.get("jaxgpu")
    x, w = operand(target, (16, 512), None), operand(target, (256, 512), "fp8_block")
    text = jax.jit(lambda x, w: quantize(x) @ w.T).lower(x, w).compile().as_text()
    assert text.count(" custom-call(") == 2
    assert not any(f" {name}(" in text for name in ("fusion", "copy", "transpose"))
