"""The primitives that hold programs of their own, rebuilt so that views reach the products inside."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values, zero_from_primal

from .._spec import Array
from ._views import is_view


class Runner(Protocol):
    """What these rules need of the interpreter that calls them."""

    def run(self, program: Any, operands: Sequence[Any]) -> list[Any]: ...

    def values_of(self, program: Any, operands: Sequence[Any]) -> list[Array]: ...

    def plain(self, operands: Sequence[Any], atoms: Sequence[Any]) -> list[Array]: ...

    def call_linear(self, function: Callable[..., Any], *arguments: Any) -> Any: ...


def bind(equation: Any, operands: Sequence[Array]) -> Sequence[Array]:
    """Run an equation as it stands."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def jaxpr_of(program: Any) -> Any:
    """Without the constants that it may be closed over."""
    return getattr(program, "jaxpr", program)


def _jit(runner: Runner, equation: Any, operands: list[Any]) -> list[Any]:
    """It is inlined, as XLA would inline it."""
    results = runner.run(equation.params["jaxpr"], operands)
    return [
        jax.device_put(result, sharding)
        if isinstance(sharding, jax.NamedSharding) and not is_view(result)
        else result
        for result, sharding in zip(results, equation.params["out_shardings"], strict=True)
    ]


def _closed_call(runner: Runner, equation: Any, operands: list[Any]) -> list[Any]:
    return runner.run(equation.params["call_jaxpr"], operands)


def _unstack(runner: Runner, equation: Any, operands: list[Any]) -> list[Any]:
    (view,), axis = operands, equation.params["axis"]
    return [view.at(axis, jnp.int32(index)) for index in range(view.shape[axis])]


def _checkpoint(runner: Runner, equation: Any, operands: list[Any]) -> list[Any]:
    program, policy, prevent_cse = (equation.params[name] for name in ("jaxpr", "policy", "prevent_cse"))
    prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
    results = jax.checkpoint(partial(runner.values_of, program), prevent_cse=prevent_cse, policy=policy)(
        operands
    )
    return _with_views_passed_on(program, operands, results)


def _with_views_passed_on(program: Any, operands: list[Any], results: Sequence[Array]) -> list[Any]:
    """A weight that a program only returns, as Flax's transforms return their state, stays a view."""
    jaxpr = jaxpr_of(program)
    views = {id(atom): view for atom, view in zip(jaxpr.invars, operands, strict=True) if is_view(view)}
    return [views.get(id(atom), result) for atom, result in zip(jaxpr.outvars, results, strict=True)]


def _scan(runner: Runner, equation: Any, operands: list[Any]) -> list[Any]:
    """A stack of weights stays whole, and the body gets a view of one entry."""
    params = equation.params
    if "ft_in" in params:  # from JAX 0.11 on
        constant_count, carry_count, _ = map(len, params["ft_in"].unpack())
    else:
        constant_count, carry_count = params["num_consts"], params["num_carry"]
    carried = slice(constant_count, constant_count + carry_count)
    constants, stacks = operands[: carried.start], operands[carried.stop :]

    def body(carry: list[Array], step: tuple[Array, list[Any]]) -> tuple[list[Array], list[Array]]:
        index, entries = step
        entries = [s.at(0, index) if is_view(s) else entry for s, entry in zip(stacks, entries, strict=True)]
        results = runner.values_of(params["jaxpr"], [*constants, *carry, *entries])
        return results[:carry_count], results[carry_count:]

    steps = jnp.arange(params["length"], dtype=jnp.int32), [None if is_view(s) else s for s in stacks]
    initial = runner.plain(operands[carried], equation.invars[carried])
    carry, stacked = jax.lax.scan(body, initial, steps, reverse=params["reverse"], unroll=params["unroll"])
    return [*carry, *stacked]


def _while(runner: Runner, equation: Any, operands: list[Any]) -> list[Any]:
    params = equation.params
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]
    return jax.lax.while_loop(
        lambda carry: runner.values_of(params["cond_jaxpr"], [*operands[:body_start], *carry])[0],
        lambda carry: runner.values_of(params["body_jaxpr"], [*operands[body_start:carry_start], *carry]),
        runner.plain(operands[carry_start:], equation.invars[carry_start:]),
    )


def _cond(runner: Runner, equation: Any, operands: list[Any]) -> Sequence[Any]:
    if equation.params.get("branches_platforms"):  # a branch may not compile for this platform
        return bind(equation, runner.plain(operands, equation.invars))
    index, *others = operands
    branches = [partial(runner.values_of, branch, others) for branch in equation.params["branches"]]
    return jax.lax.switch(index, branches)  # type: ignore[no-any-return]


def _in_moving(equation: Any, operands: Sequence[Array], moving: Sequence[int]) -> Callable[..., list[Array]]:
    """The equation, with its own rule for derivatives, as a function of the operands at these places."""

    def function(*values: Array) -> list[Array]:
        given = dict(zip(moving, values, strict=True))
        return list(bind(equation, [given.get(place, operand) for place, operand in enumerate(operands)]))

    return function


def _custom_jvp(runner: Runner, equation: Any, operands: list[Any]) -> list[Any]:
    """The user's rule still gives the derivative. It is traced and interpreted in its turn."""
    program = equation.params["call_jaxpr"]

    @jax.custom_jvp
    def function(*operands: Any) -> list[Array]:
        return runner.values_of(program, operands)

    def rule(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
        moving = [place for place, each in enumerate(tangents) if not isinstance(each, SymbolicZero)]
        moving = [place for place in moving if not is_view(primals[place])]

        def push_forward(primals: Any) -> Any:
            at, along = ([each[place] for place in moving] for each in (primals, tangents))
            return jax.jvp(_in_moving(equation, primals, moving), at, along)[1]

        return function(*primals), runner.call_linear(push_forward, primals)

    function.defjvp(rule, symbolic_zeros=True)
    return _with_views_passed_on(program, operands, function(*operands))


def _custom_vjp(runner: Runner, equation: Any, operands: list[Any]) -> list[Any]:
    """The backward pass keeps the operands, and runs both of the user's rules from them."""
    program = equation.params["call_jaxpr"]

    @jax.custom_vjp
    def function(*operands: Any) -> list[Array]:
        return runner.values_of(program, operands)

    def forward(*marked: Any) -> tuple[list[Array], Any]:
        primals = custom_vjp_primal_tree_values(marked)
        moving = [place for place, each in enumerate(marked) if not is_view(each) and each.perturbed]
        return function(*primals), (primals, dict.fromkeys(moving))  # as keys, the places stay static

    def backward(kept: Any, cotangents: Any) -> tuple[Array | None, ...]:
        primals, moving = kept[0], list(kept[1])

        def pull_back(primals: Any) -> Any:
            results, pull = jax.vjp(_in_moving(equation, primals, moving), *(primals[p] for p in moving))
            pairs = zip(results, cotangents, strict=True)
            return pull([zero_from_primal(y) if isinstance(dy, SymbolicZero) else dy for y, dy in pairs])

        gradients = dict(zip(moving, runner.call_linear(pull_back, primals), strict=True))
        return tuple(map(gradients.get, range(len(primals))))

    function.defvjp(forward, backward, symbolic_zeros=True)
    return _with_views_passed_on(program, operands, function(*operands))


REGION_RULES: dict[str, Callable[[Runner, Any, list[Any]], Sequence[Any]]] = {
    "jit": _jit,
    "closed_call": _closed_call,
    "unstack": _unstack,
    "remat2": _checkpoint,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "custom_jvp_call": _custom_jvp,
    "custom_vjp_call": _custom_vjp,
}
