"""A model on eight simulated devices equals the one on a single device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from cuquant import Model, to_numpy

from .exact import row_errors
from .makers import random_ids, tensors_of

TOKENS = random_ids(2, 13)


def mesh_of(kind=AxisType.Explicit):
    return jax.make_mesh((8,), ("x",), (kind,), devices=jax.devices("cpu"))


def on_one_device(array):
    return array.addressable_shards[0].data.shape[1:]


@pytest.mark.parametrize(
    ("family", "kv_heads", "options", "kind"),
    [
        ("llama", 8, {}, AxisType.Auto),
        ("gpt_oss", 2, {"scheme": "mxfp4"}, AxisType.Explicit),
        ("qwen3_moe", 4, {"scheme": "nvfp4", "cache": "int8_row"}, AxisType.Explicit),
    ],
)
def test_it_equals_the_unsharded_model(family, kv_heads, options, kind):
    tensors = tensors_of(family, num_attention_heads=8, num_key_value_heads=kv_heads)
    with jax.default_device(jax.devices("cpu")[0]):
        whole, sharded = (Model(tensors, jnp, mesh=mesh, **options) for mesh in (None, mesh_of(kind)))
        assert row_errors(sharded.logits(TOKENS), to_numpy(whole.logits(TOKENS))).max() < 2e-3
        assert sharded.generate(TOKENS, 5) == whole.generate(TOKENS, 5)

    attention, mlp = sharded._runner.weights.layers[1]
    assert on_one_device(jax.tree.leaves(attention.qkv)[0])[0] == 3 * 32  # a head each of q, k and v
    assert on_one_device(jax.tree.leaves(mlp.gate_up)[0])[0] == (1 if mlp.router else 2 * 128 // 8)


def test_a_layer_that_the_devices_do_not_divide_has_fewer_shards():
    """There are four heads, and two groups of 64 in the inner width."""
    tensors, mesh = tensors_of("llama", num_hidden_layers=1), mesh_of()
    with jax.set_mesh(mesh):
        sharded = Model(tensors, jnp, scheme="int4", mesh=mesh)
        got = sharded.evaluate(TOKENS[0], Model(tensors, np, scheme="int4"))
    assert got.kl < 1e-4
    assert on_one_device(sharded._runner.weights.layers[0].mlp.down.weight.scales) == (64, 1)


def test_bad_meshes():
    tensors = tensors_of("llama")
    with pytest.raises(ValueError, match=r"mesh needs the namespace jax\.numpy"):
        Model(tensors, np, mesh=mesh_of())
    with pytest.raises(ValueError, match="mesh must have one axis"):
        Model(tensors, jnp, mesh=jax.make_mesh((2, 4), ("x", "y"), devices=jax.devices("cpu")))
    with pytest.raises(TypeError, match="mesh must be"):
        Model(tensors, jnp, mesh=8)
