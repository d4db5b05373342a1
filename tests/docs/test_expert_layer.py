"""The manual's expert layer, against float64."""

from functools import partial

import jax
import numpy as np

from benchmarks import manual
from cuquant import quantize, to_numpy

from ..support import targets
from ..support.checks import BF16, normal
from ..support.products import exact, placed

EXPERTS, TAKEN, WIDTH, INNER = 6, 2, 256, 128
LAYER = partial(manual.expert_layer(), k=TAKEN)


def parameters(target):
    shapes = (EXPERTS, WIDTH), (EXPERTS, 2 * INNER, WIDTH), (EXPERTS, WIDTH, INNER)
    router, *stacks = (
        normal(shape, seed=i + 1) * BF16.type(shape[-1] ** -0.5) for i, shape in enumerate(shapes)
    )
    return [target.put(router), *(placed(target, quantize(w, "fp8_block")) for w in stacks)]


def assert_layer(got, *arguments):
    """Two casts to FP8 cost about 5%. A wrong expert or weight costs far more."""
    x, router, gate_up, down = map(exact, arguments)
    for token, row in zip(x, to_numpy(got).astype(np.float64), strict=True):
        scores = router @ token
        chosen = np.argsort(-scores)[:TAKEN]
        gate, up = np.split(gate_up[chosen] @ token, 2, axis=1)
        each = np.einsum("ewi,ei->ew", down[chosen], gate / (1 + np.exp(-gate)) * up)
        want = np.average(each, 0, np.exp(scores[chosen]))
        assert np.linalg.norm(row - want) < 0.08 * np.linalg.norm(want)


def test_with_numpy():
    arguments = normal((9, WIDTH)), *parameters(targets.get("numpy"))
    assert_layer(LAYER(np, *arguments), *arguments)


def test_under_jit(in_jax):
    arguments = in_jax.put(normal((9, WIDTH))), *parameters(in_jax)
    assert_layer(jax.jit(partial(LAYER, jax.numpy))(*arguments), *arguments)


def test_a_graph_follows_new_tokens(cupy):
    target = targets.get("gpu")
    x, weights = target.put(normal((40, WIDTH))), parameters(target)
    with cupy.cuda.Stream() as stream:
        LAYER(cupy, x, *weights)
        stream.begin_capture()  # which refuses whatever would wait for the host
        y = LAYER(cupy, x, *weights)
        graph = stream.end_capture()
        for seed in 7, 8:
            x[...] = target.put(normal((40, WIDTH), seed=seed))
            graph.launch()
            assert_layer(y, x, *weights)
