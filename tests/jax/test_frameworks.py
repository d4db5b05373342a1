"""Quantizing the models of Flax and Equinox, which know nothing of it, on one device and on several."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import cuquant
from cuquant.jax import _running, quantize_params, with_quantized

from ..backends.test_sharding import mesh_of
from .common import array, dequantized, is_quantized, layers, operations
from .test_training import error

pytestmark = pytest.mark.usefixtures("on_cpu")

WIDTH, VOCABULARY = 32, 48
TOKENS = jnp.arange(14).reshape(2, 7) * 3


def quantized_names(tree):
    leaves = jax.tree.leaves_with_path(tree, is_leaf=is_quantized)
    return {jax.tree_util.keystr(path, simple=True, separator=".") for path, w in leaves if is_quantized(w)}


def check(apply, params, products):
    """Only the embedding's rows are dequantized."""
    small = quantize_params(apply, params, TOKENS, scheme="int8_row")
    run = with_quantized(apply, activations=None)
    counts = operations(run, small, TOKENS)
    assert (counts["Matmul"], counts["Dequantize"]) == (products, 1)
    assert error(jax.jit(run)(small, TOKENS), jax.jit(apply)(dequantized(small), TOKENS)) < 1e-5
    return small


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, keep_rngs=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        return x + nnx.relu(self.up(self.attention(self.norm(x))))


class Scanned(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.blocks = nnx.vmap(Block)(rngs.fork(split=2))

    def __call__(self, tokens):
        step = nnx.remat(lambda x, block: block(x))
        x = nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(self.embed(tokens), self.blocks)
        return self.embed.attend(x)


def test_nnx_with_scanned_layers_and_a_tied_embedding(tmp_path):
    graph, state = nnx.split(nnx.jit(Scanned)(nnx.Rngs(0)))

    def apply(state, tokens):
        return nnx.merge(graph, state)(tokens)

    small = check(apply, state, products=6)
    kernels = {f"blocks.attention.{name}.kernel.value" for name in ("query", "key", "value", "out")}
    assert quantized_names(small) == {*kernels, "blocks.up.kernel.value", "embed.embedding.value"}
    cuquant.save(tmp_path / "model.safetensors", small)
    loaded, run = cuquant.load(tmp_path / "model.safetensors", jnp), jax.jit(with_quantized(apply))
    assert (run(loaded, TOKENS) == run(small, TOKENS)).all()


def test_an_nnx_module_is_its_own_parameters():
    layer, x = nnx.Linear(WIDTH, 8, rngs=nnx.Rngs(0)), array(5, WIDTH)
    small = quantize_params(nnx.Linear.__call__, layer, x, scheme="int8_row")
    assert 1e-3 < error(nnx.jit(with_quantized(nnx.Linear.__call__))(small, x), layer(x)) < 0.02


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        return x + linen.Dense(WIDTH)(linen.SelfAttention(4)(linen.LayerNorm()(x))), None


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        embed = linen.Embed(VOCABULARY, WIDTH)
        blocks = linen.scan(
            linen.remat(LinenBlock), variable_axes={"params": 1}, split_rngs={"params": True}, length=2
        )
        return embed.attend(blocks()(embed(tokens), None)[0])


def test_linen_with_layers_stacked_along_their_second_axis():
    model = LinenModel()
    small = check(model.apply, jax.jit(model.init)(jax.random.key(0), TOKENS), products=6)
    assert len(quantized_names(small)) == 6


class EquinoxModel(eqx.Module):
    embed: eqx.nn.Embedding
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __call__(self, tokens):
        x = jax.vmap(self.embed)(tokens)
        return jax.vmap(self.mlp)(self.attention(x, x, x)) @ self.embed.weight.T


def test_equinox(tmp_path):
    first, second, third = jax.random.split(jax.random.key(0), 3)
    model = EquinoxModel(
        eqx.nn.Embedding(VOCABULARY, WIDTH, key=first),
        eqx.nn.MultiheadAttention(4, WIDTH, key=second),
        eqx.nn.MLP(WIDTH, WIDTH, 64, 1, key=third),
    )

    def apply(model, tokens):
        return jax.vmap(model)(tokens)

    small = quantize_params(apply, model, TOKENS, scheme="int8_row")
    assert len(quantized_names(small)) == 7
    run = with_quantized(apply, activations=None)
    assert operations(lambda: run(small, TOKENS))["Matmul"] == 7
    assert error(eqx.filter_jit(run)(small, TOKENS), apply(dequantized(small), TOKENS)) < 1e-5

    arrays, rest = eqx.partition(small, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays, is_leaf=is_quantized)
    cuquant.save(tmp_path / "model.safetensors", leaves)
    loaded = jax.tree.unflatten(structure, cuquant.load(tmp_path / "model.safetensors", jnp))
    assert eqx.tree_equal(eqx.combine(loaded, rest), small)


def test_lora_trains_on_quantized_weights():
    model, x = nnx.LoRALinear(WIDTH, WIDTH, lora_rank=4, rngs=nnx.Rngs(0)), array(64, WIDTH) * 8
    target = model(x) + x @ array(WIDTH, 2) @ array(2, WIDTH)
    graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)

    def loss(frozen, adapters):
        return jnp.mean((nnx.merge(graph, frozen, adapters)(x) - target) ** 2)

    small, run = quantize_params(loss, frozen, adapters, scheme="int8_row"), with_quantized(loss)
    assert quantized_names(small) == {"kernel.value"}

    @jax.jit
    def step(adapters):
        return jax.tree.map(lambda a, slope: a - 3 * slope, adapters, jax.grad(run, 1)(small, adapters))

    before = run(small, adapters)
    for _ in range(300):
        adapters = step(adapters)
    assert run(small, adapters) < 0.05 * before


def heads(params, x, out_sharding=None):
    def layer(x, w):
        inner = jnp.tanh(jnp.einsum("bi,ihd->bhd", x, w["split"]))
        return jnp.einsum("bhd,hdo->bo", inner, w["join"], out_sharding=out_sharding), None

    return jax.lax.scan(layer, x, params)[0]


HEADS = {"split": array(2, 128, 8, 128), "join": array(2, 8, 128, 128)}
BY_HEADS = {"split": P(None, None, "b"), "join": P(None, "b")}
WITHIN_HEADS = {"split": P(None, None, None, "b"), "join": P(None, None, "b")}


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_sharded_weights_stay_on_their_devices(kind):
    mesh, x = mesh_of(kind), array(8, 128)
    want = with_quantized(heads)(quantize_params(heads, HEADS, x), x)

    def apply(params, x):
        return heads(params, x, P("a") if kind == "explicit" else None)

    with jax.set_mesh(mesh):
        params, x = jax.device_put((HEADS, x), (BY_HEADS, P("a")))
        small = quantize_params(apply, params, x)
        program = jax.jit(with_quantized(apply)).lower(small, x).compile()
        assert error(program(small, x), want) < 1e-3
    for name, spec in ("split", P(None, "b")), ("join", P(None, None, "b")):
        assert small[name].matrices.codes.sharding.is_equivalent_to(NamedSharding(mesh, spec), 3)
    assert re.findall(r" (all-gather|all-reduce|all-to-all|collective-permute)\(", program.as_text()) == [
        "all-reduce"
    ]


def test_fully_sharded_layers_are_gathered_one_at_a_time(monkeypatch):
    monkeypatch.setattr(_running, "_has_ampere_or_later", lambda: True)
    mesh = mesh_of("auto")
    w = jax.device_put(array(3, 512, 512), NamedSharding(mesh, P(None, "a")))
    x = jax.device_put(array(8, 512), NamedSharding(mesh, P("a")))
    program = jax.jit(with_quantized(layers)).lower(quantize_params(layers, w, x), x).compile().as_text()
    gathered = re.findall(r"\[([\d,]+)\]\S* all-gather\(", program)
    assert gathered
    assert not [shape for shape in gathered if shape.startswith("3,")]


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_any_other_sharding_gives_the_same_results_and_gradients(kind):
    def loss(params, x):
        return (heads(params, x, P("a") if jax.typeof(x).sharding.spec[0] else None) ** 2).sum()

    x, slope = array(8, 128), jax.jit(jax.grad(with_quantized(loss, activations=None), 1))
    want = slope(quantize_params(loss, HEADS, x), x)
    with jax.set_mesh(mesh_of(kind)):
        params, x = jax.device_put((HEADS, x), (WITHIN_HEADS, P("a")))
        assert error(slope(quantize_params(loss, params, x), x), want) < 0.01


def test_a_tied_table_on_explicit_axes():
    def apply(table, tokens):
        return table.at[tokens].get(out_sharding=P("a")) @ table.T

    with jax.set_mesh(mesh_of("explicit")):
        table, tokens = jax.device_put((array(40, 32), jnp.arange(8) * 5), (P("b"), P("a")))
        small = quantize_params(apply, table, tokens, scheme="int4")
        program = jax.jit(with_quantized(apply)).lower(small, tokens).compile()
        assert error(program(small, tokens), apply(dequantized(small), tokens)) < 1e-5
    assert "all-gather" not in program.as_text()


def test_it_runs_inside_shard_map():
    def apply(w, x):
        return jax.lax.psum(x @ w + w.sum(0), "b")

    mesh, w, x = mesh_of("auto"), array(512, 8), array(8, 512)
    small = quantize_params(lambda w, x: x @ w, w, x, scheme="int8")
    specs = jax.tree.map(lambda _: P(None, "b"), small), P("a", "b")
    run = jax.shard_map(with_quantized(apply, activations=None), mesh=mesh, in_specs=specs, out_specs=P("a"))
    assert error(jax.jit(run)(small, x), (x + 1) @ dequantized(small)) < 1e-5
