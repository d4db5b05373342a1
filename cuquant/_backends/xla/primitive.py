"""One JAX primitive for every operation. Its rules ask the operation, so a new one needs none of its own."""

from collections.abc import Sequence
from functools import partial, reduce
from math import prod
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from ..._ops import Computation, Operation
from ..._ops.base import Tracing
from ..._spec import Array, Arrays, Shape, Spec
from . import calls, sharding
from .sharding import numpy_rules, specs_of

primitive = Primitive("cuquant")
primitive.multiple_results = True


def apply(operation: Operation, interpret: bool, names: tuple[str, ...], *inputs: Array) -> Sequence[Array]:
    operation.results(specs_of(names, inputs))
    return _bind(
        *inputs, operation=operation, names=names, interpret=interpret, orders=(*operation.orders.items(),)
    )


def varying_alike(*arrays: Array) -> list[Array]:
    """Under shard_map, make all vary over the mesh axes that any does."""
    axes = frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in arrays))
    return [varying_along(axes, array) for array in arrays]


def varying_along(axes: frozenset[str], array: Array) -> Array:
    missing = tuple(sorted(axes - jax.typeof(array).manual_axis_type.varying))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def _bind(*inputs: Array, **params: Any) -> Sequence[Array]:
    results: Sequence[Array] = primitive.bind(*varying_alike(*inputs), **params)
    return results


def _types(*inputs: Any, operation: Operation, names: Sequence[str], **_: Any) -> list[Any]:
    results = operation.results(specs_of(names, inputs)).values()
    return [
        inputs[0].update(shape=result.shape, dtype=result.dtype, weak_type=False, sharding=placed)
        for result, placed in zip(results, sharding.of_results(operation, names, inputs), strict=True)
    ]


def _tracing(operation: Operation, interpret: bool, orders: Any) -> Tracing:
    def run(other: Operation, inputs: Arrays) -> Sequence[Array]:
        # An operation of the same kind works on arrays that lie in memory as this one's do, even under vmap.
        own_orders = orders if type(other) is type(operation) else (*other.orders.items(),)
        return _bind(
            *inputs.values(), operation=other, names=tuple(inputs), interpret=interpret, orders=own_orders
        )

    return Tracing(jnp, run, sharding.replicated, sharding.sharded_axes)


def _jvp(primals: Any, tangents: Any, *, operation: Operation, names: Any, **params: Any) -> tuple[Any, Any]:
    moving = {name: t for name, t in zip(names, tangents, strict=True) if not isinstance(t, ad.Zero)}
    with numpy_rules():
        terms = operation.tangent_terms(
            _tracing(operation, **params), dict(zip(names, primals, strict=True)), moving
        )
    (y,) = _bind(*primals, operation=operation, names=names, **params)
    placed = (sharding.placed_as(jnp.broadcast_to(term, y.shape), jax.typeof(y)) for term in terms)
    return [y], [reduce(add, (term.astype(y.dtype) for term in placed))]


def _transpose(
    cotangents: Any, *arrays: Any, operation: Operation, names: Any, **params: Any
) -> Sequence[Any]:
    dy, inputs = ad.instantiate_zeros(*cotangents), dict(zip(names, arrays, strict=True))
    (linear,) = (name for name, x in inputs.items() if ad.is_undefined_primal(x))
    like = inputs[linear].aval
    with numpy_rules():
        result = operation.cotangent(_tracing(operation, **params), inputs, linear, like, dy)
    return [sharding.placed_as(result.astype(like.dtype), like) if name == linear else None for name in names]


def _vmap(
    inputs: Sequence[Array], axes: Sequence[int | None], *, operation: Operation, orders: Any, **params: Any
) -> tuple[Sequence[Array], list[int]]:
    names = params["names"]
    count = next(a.shape[axis] for a, axis in zip(inputs, axes, strict=True) if axis is not None)
    places = dict(zip(names, axes, strict=True))
    fixed = {name: a for name, a in zip(names, inputs, strict=True) if places[name] is None}
    inputs = [
        a[None] if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(inputs, axes, strict=True)
    ]
    each = {name: Spec.dense(a.shape[1:], a.dtype) for name, a in zip(names, inputs, strict=True)}
    results, stack = operation.results(each), operation.stack(each)
    if stack is None:

        def one(entry: Arrays) -> Sequence[Array]:
            return _bind(
                *map({**fixed, **entry}.__getitem__, names), operation=operation, orders=orders, **params
            )

        moving = {name: a for name, a in zip(names, inputs, strict=True) if name not in fixed}
        return sharding.mapped(one, moving), [0] * len(results)

    once = {name for group in stack.broadcast if fixed.keys() >= {*group} for name in group}
    inputs = [
        a if name in once else jnp.broadcast_to(a, (count, *a.shape[1:]))
        for name, a in zip(names, inputs, strict=True)
    ]
    stacked = [_as_stack(a, stack.shapes[name]) for name, a in zip(names, inputs, strict=True)]
    # An operand that keeps its shape is read or written where it lies.
    before, after = each | results, specs_of(names, stacked)
    after |= stack.operation.results(after)
    orders = tuple(
        (name, _stacked(order, len(shape), places.get(name) or 0) if after[name].shape[1:] == shape else None)
        for name, order in orders
        for shape in [before[name].shape]
    )
    outs = _bind(*stacked, operation=stack.operation, orders=orders, **params)
    outs = [out if out.ndim else jnp.broadcast_to(out, (count,)) for out in outs]
    outs = [_as_stack(out, spec.shape) for out, spec in zip(outs, results.values(), strict=True)]
    return outs, [0] * len(outs)


def _stacked(order: Shape | None, rank: int, place: int) -> Shape:
    """An order in memory, with a new first axis that lies at `place` in it."""
    moved = [axis + 1 for axis in order or range(rank)]
    return (*moved[:place], 0, *moved[place:])


def _as_stack(array: Array, shape: Shape) -> Array:
    if prod(array.shape[1:]) == prod(shape):
        return array.reshape(len(array), *shape)
    if not shape:  # each of its batches has the same value
        return array.max(tuple(range(1, array.ndim)))
    return jnp.broadcast_to(array.reshape(len(array), *(1 for _ in shape)), (len(array), *shape))


def _traced(computation: Computation, inputs: Arrays) -> Sequence[Array]:
    with numpy_rules():
        return computation.reference(jnp, inputs)


def _lower(
    on_gpu: bool, context: Any, *values: Any, operation: Operation, names: Any, interpret: bool, orders: Any
) -> Any:
    run = partial(calls.run, orders=dict(orders)) if on_gpu and not interpret else _traced
    return sharding.lower(context, values, operation, names, run)


prim_requires_devices_during_lowering.add(primitive)  # for custom_partitioning; there is no public way
primitive.def_abstract_eval(_types)
primitive.def_impl(partial(xla.apply_primitive, primitive))
ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
batching.primitive_batchers[primitive] = _vmap
mlir.register_lowering(primitive, partial(_lower, False))
mlir.register_lowering(primitive, partial(_lower, True), platform="cuda")
