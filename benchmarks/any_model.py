"""A Flax model under `with_quantized`, beside bfloat16 and the same model written by hand with `matmul`.

The model is a few transformer blocks at Llama-3-8B's shapes. Each row is one new token of a sequence with a
short cache, or at 4096 rows all are one prompt. Run it alone with ``python -m benchmarks.any_model``.
"""

import argparse
import math
import re
from functools import cache

import cuquant

from . import results
from .jax_calls import seconds

WIDTH, INNER, HEADS, KV_HEADS, HEAD_WIDTH = 4096, 14336, 32, 8, 128
BLOCKS = 8  # which hide the host's time for a call
CACHED_KEYS, MOST_SEQUENCES = 16, 64
SCHEMES = {"fp8_block": "fp8", "int4": None}  # and that of the activations
_MOST_DIFFERENCE = 0.25  # between the cases, of which some round the activations of every block to FP8


def attend(q, k, v):
    """Of (rows, heads, width). Only the products matter here, so a step's cache repeats its own key."""
    import jax.numpy as jnp

    if len(q) > MOST_SEQUENCES:
        return cuquant.attention(q[None], k[None], v[None])[0]
    keys, values = (jnp.repeat(each[:, None], CACHED_KEYS, axis=1) for each in (k, v))
    return cuquant.attention(q[:, None], keys, values)[:, 0]


@cache
def flax_model():
    """The blocks' one graph, and their states."""
    import jax
    import jax.numpy as jnp
    from flax import nnx

    class Block(nnx.Module):
        def __init__(self, rngs):
            options = {"use_bias": False, "param_dtype": jnp.bfloat16, "rngs": rngs}
            options["kernel_init"] = nnx.initializers.normal(WIDTH**-0.5)
            self.q = nnx.LinearGeneral(WIDTH, (HEADS, HEAD_WIDTH), **options)
            self.k = nnx.LinearGeneral(WIDTH, (KV_HEADS, HEAD_WIDTH), **options)
            self.v = nnx.LinearGeneral(WIDTH, (KV_HEADS, HEAD_WIDTH), **options)
            self.out = nnx.LinearGeneral((HEADS, HEAD_WIDTH), WIDTH, axis=(-2, -1), **options)
            self.gate = nnx.Linear(WIDTH, INNER, **options)
            self.up = nnx.Linear(WIDTH, INNER, **options)
            self.down = nnx.Linear(INNER, WIDTH, **options)

        def __call__(self, x):
            h = normalized(x)
            x += self.out(attend(self.q(h), self.k(h), self.v(h)))
            h = normalized(x)
            return x + self.down(jax.nn.silu(self.gate(h)) * self.up(h))

    graph, _ = nnx.split(nnx.eval_shape(lambda: Block(nnx.Rngs(0))))
    initial = jax.jit(lambda key: nnx.to_pure_dict(nnx.state(Block(nnx.Rngs(key)))))
    return graph, [initial(jax.random.key(seed, impl="rbg")) for seed in range(BLOCKS)]


def normalized(x):
    import jax

    wide = x.astype("float32")
    return (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype)


def unrolled(states, x):
    from flax import nnx

    for state in states:
        x = nnx.merge(flax_model()[0], state)(x)
    return x


def scanned(stack, x):
    import jax

    return jax.lax.scan(lambda x, state: (unrolled([state], x), None), x, stack)[0]


def by_hand(activations):
    """It reads the same matrices, and rounds each input once."""
    import jax

    def products(x, *layers):
        rows = cuquant.quantize(x, activations) if activations else x
        kernels = (layer["kernel"] for layer in layers)
        return [rows @ (w.matrices.T if isinstance(w, cuquant.Folded) else w) for w in kernels]

    def model(states, x):
        for s in states:
            q, k, v = (
                y.reshape(len(x), -1, HEAD_WIDTH) for y in products(normalized(x), s["q"], s["k"], s["v"])
            )
            x += products(attend(q, k, v).reshape(len(x), -1), s["out"])[0]
            gate, up = products(normalized(x), s["gate"], s["up"])
            x += products(jax.nn.silu(gate) * up, s["down"])[0]
        return x

    return model


def copies_of_weights(program):
    """The instructions of a compiled program that make an array as large as the smallest weight's codes."""
    smallest = WIDTH * KV_HEADS * HEAD_WIDTH // 2
    made = re.findall(r"= \w+\[(\d[\d,]*)\]\S* (?:fusion|copy|custom-call|transpose)\(", program.as_text())
    return sum(math.prod(map(int, shape.split(","))) >= smallest for shape in made)


def rows(row_counts=(1, 16, 4096), schemes=tuple(SCHEMES)):
    import jax
    import jax.numpy as jnp

    _, states = flax_model()
    stack = jax.tree.map(lambda *arrays: jnp.stack(arrays), *states)
    for count in row_counts:
        x = jax.random.normal(jax.random.key(0), (count, WIDTH), jnp.bfloat16)
        plain, calls = jax.jit(unrolled), 30 if count <= MOST_SEQUENCES else 2
        plain_seconds = seconds(plain, states, x, calls=calls)
        for scheme in schemes:
            small = cuquant.jax.quantize_params(unrolled, states, x, scheme=scheme)
            small_stack = cuquant.jax.quantize_params(scanned, stack, x, scheme=scheme)
            cases = {
                "by hand": (by_hand(SCHEMES[scheme]), small),
                "with_quantized": (cuquant.jax.with_quantized(unrolled), small),
                "under scan": (cuquant.jax.with_quantized(scanned), small_stack),
                "activations=None": (cuquant.jax.with_quantized(unrolled, activations=None), small),
            }
            times, copies, expected = {}, 0, None
            for name, (function, params) in cases.items():
                program = jax.jit(function).lower(params, x).compile()
                y = program(params, x).astype("float32")
                expected = y if expected is None else expected
                assert jnp.linalg.norm(y - expected) < _MOST_DIFFERENCE * jnp.linalg.norm(expected), name
                times[name] = seconds(program, params, x, calls=calls)
                copies += copies_of_weights(program)
            yield {
                "weights": scheme,
                "rows": str(count),
                "bfloat16, us a block": f"{plain_seconds / BLOCKS * 1e6:.0f}",
                **{f"{name}, us": f"{time / BLOCKS * 1e6:.0f}" for name, time in times.items()},
                "time over by hand": f"{times['with_quantized'] / times['by hand']:.3f}",
                "times bfloat16": f"{plain_seconds / times['with_quantized']:.2f}",
                # A prompt's activations are as large as weights.
                "copies of weights": str(copies) if count <= MOST_SEQUENCES else "",
            }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 4096])
    parser.add_argument("--scheme", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    options = parser.parse_args()
    print(results.markdown(list(rows(options.rows, options.scheme))))
