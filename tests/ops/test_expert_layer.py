"""Routing, and the layer of experts, against float64."""

from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest

from cuquant import Rotation, _backends, quantize, stack, to_numpy
from cuquant._api.experts import Routing, expert_layer, mixture_of_experts, route
from cuquant._api.layers import Linear, RmsNorm
from cuquant._ops.layers.routing import SortPairs

from ..support import targets
from ..support.checks import BF16, normal
from ..support.products import exact, uneven
from .test_gates import GPT_OSS
from .test_linear import EPS, SILU, assert_rows_close, layer_of, normalized, there, through

WIDTH, INNER = 128, 64


def check_route(target, scores, top_k, renormalize):
    got = route(target.put(scores), top_k, renormalize=renormalize)
    chosen = np.argsort(-exact(scores), axis=-1, stable=True)[..., :top_k]
    shares = np.exp(exact(scores))
    weights = np.take_along_axis(shares, chosen, -1)
    np.testing.assert_array_equal(to_numpy(got.experts), chosen)
    total = (weights if renormalize else shares).sum(-1, keepdims=True)
    np.testing.assert_allclose(to_numpy(got.weights), weights / total, rtol=1e-5)


@pytest.mark.with_jax
@pytest.mark.parametrize(("experts", "top_k", "renormalize"), [(4, 4, True), (37, 3, False), (128, 8, True)])
def test_routing_takes_the_best_and_the_first_of_a_tie(kernels, experts, top_k, renormalize):
    check_route(kernels, np.round(normal((2, 3, experts), np.float32) * 4) / 2, top_k, renormalize)


def test_a_nan_score_shows_in_the_weights_and_picks_real_experts(anywhere):
    got = route(anywhere.put(np.array([[1, np.nan, 3, -np.inf], [np.nan] * 4], np.float32)), 2)
    assert to_numpy(got.experts).tolist() == [[1, 2], [0, 1]]
    assert np.isnan(to_numpy(got.weights)).all()


@pytest.mark.parametrize("tokens", [1, 45, 700])
def test_pairs_are_sorted_stably_with_strangers_last(anywhere, tokens):
    experts = np.random.default_rng(0).integers(-1, 7, (tokens, 3), np.int32)
    sizes, places, sources = map(to_numpy, _backends.run(SortPairs(5), {"experts": anywhere.put(experts)}))
    groups = np.where(experts < 0, 5, np.minimum(experts, 5)).ravel()
    order = sorted(range(groups.size), key=groups.__getitem__)
    assert sizes.tolist() == np.bincount(groups, minlength=6)[:5].tolist()
    assert places.ravel()[order].tolist() == [*range(groups.size)]
    assert sources.tolist() == [pair // 3 for pair in order]


def expected(x, routing, gate_up, down, gate, norm):
    stacks = [[exact(array) for array in layer] for layer in (gate_up, down)]
    rows, y = normalized(exact(x), norm), np.zeros(x.shape)
    for (token, choice), expert in np.ndenumerate(routing.experts):
        if 0 <= expert < len(gate_up.weight):
            first, second = (Linear(weight[expert], bias[expert]) for weight, bias in stacks)
            y[token] += routing.weights[token, choice] * through(through(rows[token], first, gate), second)
    return y


def case_of(scheme, tokens, experts, dtype=BF16):
    """Two experts of the router's are not in the stacks."""
    x, norm = uneven((tokens, WIDTH), dtype), RmsNorm(normal(WIDTH, dtype), EPS)
    gate_up = layer_of((experts, 2 * INNER, WIDTH), scheme, dtype)
    down = layer_of((experts, WIDTH, INNER), scheme, dtype, seed=2)
    chosen, weights = route(normal((tokens, experts + 2), np.float32), 3)
    return x, Routing(chosen - 1, weights), gate_up, down, norm


def check_layer(target, scheme, tokens, experts, gate, dtype=BF16, error=0.012):
    x, routing, gate_up, down, norm = case = case_of(scheme, tokens, experts, dtype)
    want = expected(x, routing, gate_up, down, gate, norm) + exact(x)
    x, routing, gate_up, down, norm = (there(target, value) for value in case)
    assert_rows_close(expert_layer(x, routing, gate_up, down, gate, norm=norm, residual=x), want, error)


@pytest.mark.with_jax
@pytest.mark.sampled("cpu75", "gpu75", "jax", "jaxcpu90")
@pytest.mark.parametrize(("tokens", "experts"), [(1, 2), (3, 20), (11, 5)])
@pytest.mark.parametrize(("scheme", "gate"), [(None, SILU), ("mxfp4", GPT_OSS), ("fp8_row", SILU)])
def test_the_layer(kernels, scheme, gate, tokens, experts):
    check_layer(kernels, scheme, tokens, experts, gate)


def test_float32(anywhere):
    check_layer(anywhere, None, 1, 4, SILU, np.float32, error=1e-5)


def test_many_tokens_are_rounded_to_8_bits_beside_such_weights(anywhere):
    check_layer(anywhere, "fp8_block", 40, 3, SILU, error=0.08)


def test_no_tokens(anywhere):
    x, routing, gate_up, down, _ = (there(anywhere, value) for value in case_of("int4", 0, 3))
    assert expert_layer(x, routing, gate_up, down, SILU).shape == (0, WIDTH)


@pytest.mark.parametrize("tokens", [1, 7])
def test_experts_shard(in_jax, tokens):
    devices = jax.devices(in_jax.device.platform)[:2]
    mesh, spec = jax.make_mesh((len(devices),), ("model",), devices=devices), jax.P
    *arrays, _ = case_of("mxfp4", tokens, 4)

    def on_shard(x, routing, gate_up, down):
        own = routing.experts - jax.lax.axis_index("model") * len(down.weight)
        return jax.lax.psum(expert_layer(x, routing._replace(experts=own), gate_up, down, SILU), "model")

    layouts = spec(), spec(), spec("model"), spec("model")
    shards = [jax.device_put(a, jax.NamedSharding(mesh, s)) for a, s in zip(arrays, layouts, strict=True)]
    got = jax.jit(jax.shard_map(on_shard, mesh=mesh, in_specs=layouts, out_specs=spec()))(*shards)
    assert_rows_close(got, expected(*arrays, SILU, None))


@pytest.mark.parametrize("renormalize", [True, False])
def test_the_whole_mixture(library, renormalize):
    x, _, gate_up, down, _ = case_of("fp8_block", 6, 5)
    router = layer_of((5, WIDTH), None, seed=4)
    routing = route(through(exact(x), router).astype(np.float32), 2, renormalize=renormalize)
    weights, biases = zip(*there(library, [router, gate_up, down]), strict=True)
    options = {"activation": GPT_OSS, "renormalize": renormalize, "biases": biases}
    got = mixture_of_experts(library.put(x.reshape(2, 3, WIDTH)), *weights, 2, **options)
    assert_rows_close(got, expected(x, routing, gate_up, down, GPT_OSS, None).reshape(2, 3, WIDTH))


def mixture_case(tokens, width=64, inner=32, dtype=BF16):
    shapes = (tokens, width), (4, width), (4, 2 * inner, width), (4, width, inner)
    return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize(
    "changed",
    [
        lambda x, *weights: (x.astype(np.float64), *weights),
        lambda x, *weights: (np.asfortranarray(x)[::-1], *(w.mT.copy().mT for w in weights)),
        lambda x, *weights: (x[0], *weights),
        lambda x, router, gate_up, down: (x[:, :37], router[:, :37], gate_up[:, :10, :37], down[:, :37, :5]),
        lambda x, router, gate_up, down: (x, router, gate_up[:, :0], down[..., :0]),
        lambda x, *weights: (x, *(quantize(w, "int8_row", rotation=Rotation(32, 1)) for w in weights)),
        lambda x, router, *stacks: (x, router, *(stack([quantize(w, "nvfp4") for w in s]) for s in stacks)),
    ],
    ids=["float64", "strided", "vector", "ragged", "no inner width", "rotated", "a tensor scale each"],
)
def test_any_kind_of_array(kernels, changed, tokens):
    arguments = changed(*mixture_case(tokens))
    want = mixture_of_experts(*arguments, 2)
    got = to_numpy(mixture_of_experts(*(there(kernels, each) for each in arguments), 2))
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert np.linalg.norm(exact(got) - exact(want)) <= 0.012 * np.linalg.norm(exact(want))


def test_vmap(in_jax):
    x, *weights = map(in_jax.put, mixture_case(6))
    got = jax.vmap(lambda rows: mixture_of_experts(rows, *weights, 2))(x.reshape(2, 3, -1))
    assert_rows_close(got.reshape(x.shape), exact(mixture_of_experts(x, *weights, 2)))


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("tokens", [1, 7])
def test_a_mixture_leaves_sharded_experts_where_they_are(tokens, axis_type):
    mesh = jax.make_mesh((2,), ("model",), (axis_type,), devices=jax.devices("cpu")[:2])
    (x, _, gate_up, down, _), router = case_of("mxfp4", tokens, 4), normal((4, WIDTH))
    stacks = gate_up.weight, down.weight
    arguments = (
        *jax.device_put((x, router), jax.NamedSharding(mesh, jax.P())),
        *jax.device_put(stacks, jax.NamedSharding(mesh, jax.P("model"))),
    )
    with jax.set_mesh(mesh):
        program = jax.jit(partial(mixture_of_experts, top_k=2)).lower(*arguments).compile()
    assert "all-gather" not in program.as_text()
    assert_rows_close(program(*arguments), exact(mixture_of_experts(x, router, *stacks, 2)))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"top_k": 2.0}, TypeError, "top_k"),
        ({"top_k": 5}, ValueError, "top_k"),
        ({"router": normal((3, 16))}, ValueError, "router"),
        ({"down": normal((4, 8, 16))}, ValueError, "down"),
        ({"down": [1]}, TypeError, "down"),
        ({"activation": "relu"}, ValueError, "activation"),
        ({"renormalize": None}, TypeError, "renormalize"),
        ({"biases": normal(4)}, TypeError, "biases"),
        ({"biases": (None, None, normal(16))}, ValueError, "bias"),
    ],
)
def test_bad_arguments(changes, error, message):
    weights = {"router": normal((4, 16)), "gate_up": normal((4, 16, 16)), "down": normal((4, 16, 8))}
    with mock.patch.object(_backends, "run", side_effect=AssertionError), pytest.raises(error, match=message):
        mixture_of_experts(normal((2, 16)), **{**weights, "top_k": 2, **changes})


@pytest.mark.parametrize("tokens", [1, 11])
def test_a_graph_follows_new_scores(cupy, tokens):
    from cuquant._backends import graphs

    target, (x, _, gate_up, down, norm) = targets.get("gpu"), case_of("int4", tokens, 6)
    scores = target.put(normal((tokens, 6), np.float32))
    rows, first, second, weight = (there(target, value) for value in (x, gate_up, down, norm))

    def layer():
        return expert_layer(rows, route(scores, 2), first, second, SILU, norm=weight)

    with cupy.cuda.Stream():
        layer()
        graph, y = graphs.capture(layer)
        for seed in 7, 8:
            scores.set(new := normal((tokens, 6), np.float32, seed))
            graph.launch()
            assert_rows_close(y, expected(x, route(new, 2), gate_up, down, SILU, norm))


@pytest.mark.parametrize(("experts", "top_k"), [(4, 0), (4, 5), (1025, 2)])
def test_bad_routing(experts, top_k):
    with pytest.raises(ValueError, match="experts"):
        route(normal((2, experts)), top_k)
