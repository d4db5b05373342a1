"""Small functions to quantize, and ways to look at their parameters and traced programs."""

from collections import Counter

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

import cuquant
from cuquant import Folded, Quantized

from ..support.checks import normal


def array(*shape, seed=0):
    return jnp.asarray(normal(shape, "float32", seed + sum(shape))) / 8


def is_quantized(leaf):
    return isinstance(leaf, Quantized | Folded)


def dequantized(tree):
    return jax.tree.map(lambda w: cuquant.dequantize(w) if is_quantized(w) else w, tree, is_leaf=is_quantized)


def schemes_in(tree):
    return [
        leaf.scheme.element if is_quantized(leaf) else ""
        for leaf in jax.tree.leaves(tree, is_leaf=is_quantized)
    ]


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def operations(function, *arguments):
    """How often the live part of the traced program has each primitive, and each operation of ours."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    found = equations(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])
    return Counter(
        type(e.params["operation"]).__name__ if "operation" in e.params else e.primitive.name for e in found
    )


def assert_only_matmul(function, *arguments):
    counts = operations(function, *arguments)
    assert counts["Matmul"]
    assert not counts.keys() & {"Dequantize", "dot_general", "ragged_dot_general"}


def einsum(subscripts):
    return lambda w, x: jnp.einsum(subscripts, w, x)


def layers(w, x, **options):
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w, **options)[0]
