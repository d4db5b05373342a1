"""Training on 8 simulated devices."""

import re
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from cuquant.jax import dot_general, ragged_dot

from ..backends.test_sharding import mesh_of
from ..support.checks import normal
from .test_training import error, linear

# Of x, the two weights and what lies between them.
LAYOUTS = {
    "data": (P("a"), P(), P(), P("a")),
    "tensor": (P(), P(None, "b"), P("b"), P(None, None, "b")),
    "fully sharded": (P("a"), P("a"), P(None, "a"), P("a")),
    "all three": (P("a"), P("a", "b"), P("b", "a"), P("a", None, "b")),
}
ARRAYS = [normal(shape, "float32", i) / 8 for i, shape in enumerate([(4, 128, 256), (256, 768), (768, 256)])]


def slopes(product, placed=lambda dot, _: dot()):
    def loss(x, up, down):
        numbers = ((2,), (0,)), ((), ())
        hidden = placed(partial(product, x, up, numbers), 3)
        return (placed(partial(product, jnp.tanh(hidden), down, numbers), 0) * x).sum()

    return jax.grad(loss, (0, 1, 2))


def compiled(product, mesh, specs):
    """With its collectives, but for those of maxima."""
    shardings = [NamedSharding(mesh, spec) for spec in specs]

    def placed(dot, i):
        if mesh.explicit_axes:
            return dot(out_sharding=shardings[i])
        return jax.lax.with_sharding_constraint(dot(), shardings[i])

    arrays = jax.device_put(ARRAYS, shardings[:3])
    step = jax.jit(slopes(product, placed), out_shardings=tuple(shardings[:3]))
    program = step.lower(*arrays).compile({"xla_disable_hlo_passes": "cpu-all-reduce-combiner"})
    kinds = r"= (?!u32)\S.* (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\("
    return partial(program, *arrays), Counter(re.findall(kinds, program.as_text()))


@pytest.mark.sampled("explicit")
@pytest.mark.parametrize(
    ("recipe", "mode", "layout"),
    [
        *(("fp8", mode, layout) for mode in ("auto", "explicit") for layout in LAYOUTS),
        ("fp8_tensor", "explicit", "all three"),
        ("int8", "auto", "all three"),
        ("nvfp4", "auto", "all three"),
    ],
)
def test_no_more_collectives_than_without_quantization(recipe, mode, layout):
    ours, mesh = partial(dot_general, recipe=recipe, key=jax.random.key(0)), mesh_of(mode)
    run, collectives = compiled(ours, mesh, LAYOUTS[layout])
    assert collectives
    assert collectives <= compiled(jax.lax.dot_general, mesh, LAYOUTS[layout])[1]
    if layout == "all three":  # the order of a sum moves a few codes
        assert max(map(error, run(), jax.jit(slopes(ours))(*ARRAYS))) < 0.005


@pytest.mark.parametrize("manual", ["ab", "a"])
def test_shard_map_sums_the_gradient_of_shared_weights(manual):
    mesh, (x, w) = mesh_of("explicit"), (ARRAYS[0].reshape(512, 256), ARRAYS[1])
    sharded = jax.shard_map(
        linear, mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"), axis_names=set(manual)
    )
    placed = jax.device_put((x, w), (NamedSharding(mesh, P("a")), NamedSharding(mesh, P())))
    slope = lambda f: jax.jit(jax.grad(lambda x, w: (f(x, w) ** 2).sum(), (0, 1)))  # noqa: E731
    with jax.set_mesh(mesh):
        got = slope(sharded)(*placed)
    assert max(map(error, got, slope(linear)(x, w))) < 1e-4


def test_experts_keep_their_gradients_on_their_devices():
    mesh, sizes = mesh_of("auto"), jnp.int32([100, 0, 30, 120])
    x, w = normal((256, 128), "float32"), normal((4, 128, 256), "float32")
    slope = jax.grad(lambda x, w: (ragged_dot(x, w, sizes) ** 2).sum(), (0, 1))
    placed = jax.device_put(w, NamedSharding(mesh, P("a", None, "b")))
    program = jax.jit(slope, out_shardings=(None, placed.sharding)).lower(x, placed).compile()
    assert not re.search(r"= (?!s32)\S+ all-gather", program.as_text())
    assert max(map(error, program(x, placed), jax.jit(slope)(x, w))) < 1e-4
