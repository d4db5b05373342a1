"""Runs a traced program whose weights are views, and hands each product of one to a function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Literal

from .._backends.xla.primitive import varying_along
from .._spec import Array
from ._embeddings import looked_up
from ._products import placed_as
from ._regions import REGION_RULES, bind, jaxpr_of
from ._uses import Use, use_in
from ._views import VIEW_RULES, View, is_view

# The result of a product, or None to leave it to the program. The flag says that it must be linear in `x`.
Multiply = Callable[[Use, bool], Array | None]


@dataclass(frozen=True)
class Interpreter:
    multiply: Multiply
    is_linear: bool = False  # in a derivative's rule, which JAX may transpose

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Trace and run a function of trees that hold views. It sees arrays in their place."""
        leaves, structure = jax.tree.flatten(arguments, is_leaf=is_view)
        views, with_arrays = split(leaves, is_view)
        rebuilders = []

        def on_arrays(*arrays: Array) -> list[Array]:
            results, result_structure = jax.tree.flatten(
                function(*jax.tree.unflatten(structure, with_arrays(arrays)))
            )
            traced, with_values = split(results, lambda result: isinstance(result, jax.Array))
            rebuilders.append(lambda values: jax.tree.unflatten(result_structure, with_values(values)))
            return traced

        program = jax.make_jaxpr(on_arrays)(*map(_type_of, views))
        return rebuilders[0](self.values_of(program, views))

    def call_linear(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return replace(self, is_linear=True).call(function, *arguments)

    def values_of(self, program: Any, operands: Sequence[Any]) -> list[Array]:
        """As `run`, with no view among the results."""
        return self.plain(self.run(program, operands), jaxpr_of(program).outvars)

    def run(self, program: Any, operands: Sequence[Any]) -> list[Any]:
        jaxpr = jaxpr_of(program)
        known = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))
        known.update(zip(jaxpr.invars, operands, strict=True))
        last_reader = {atom: eqn for eqn in jaxpr.eqns for atom in _variables(eqn.invars)}
        last_reader |= dict.fromkeys(_variables(jaxpr.outvars))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            origin = equation.source_info
            scope = source_info_util.current_name_stack() + origin.name_stack
            with source_info_util.user_context(origin.traceback, name_stack=scope), equation.ctx.manager:
                results = self._apply(equation, [*map(read, equation.invars)])
            known.update(zip(equation.outvars, results, strict=True))
            for atom in _variables(equation.invars):  # or a call outside jit would keep every activation
                if last_reader[atom] is equation:
                    known.pop(atom, None)
        return [*map(read, jaxpr.outvars)]

    def _apply(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        if any(map(is_view, operands)):
            if rule := REGION_RULES.get(equation.primitive.name):
                return rule(self, equation, operands)
            if (result := self._without_dequantizing(equation, operands)) is not None:
                return [result]
        return bind(equation, self.plain(operands, equation.invars))

    def _without_dequantizing(self, equation: Any, operands: list[Any]) -> View | Array | None:
        name, (first, *others) = equation.primitive.name, operands
        if use := use_in(equation, _with_plain_vectors(equation, operands)):
            return self.multiply(use, self.is_linear)
        if any(map(is_view, others)):
            return None
        if name in VIEW_RULES:
            return VIEW_RULES[name](first, equation.outvars[0].aval.shape, *others, **equation.params)
        return looked_up(first, equation, *others) if name == "gather" else None

    def plain(self, operands: Sequence[Any], atoms: Sequence[Any]) -> list[Array]:
        """Dequantize any views, for the variables that they stand for."""
        return [*map(_values, operands, atoms)]


def split(
    leaves: Sequence[Any], is_chosen: Callable[[Any], bool]
) -> tuple[list[Any], Callable[..., list[Any]]]:
    """The chosen leaves, and a function that gives all the leaves with others in the place of those."""
    chosen = [*map(is_chosen, leaves)]
    rest = [None if flag else leaf for leaf, flag in zip(leaves, chosen, strict=True)]

    def with_others(others: Sequence[Any]) -> list[Any]:
        remaining = iter(others)
        return [next(remaining) if flag else leaf for leaf, flag in zip(rest, chosen, strict=True)]

    return [leaf for leaf, flag in zip(leaves, chosen, strict=True) if flag], with_others


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _with_plain_vectors(equation: Any, operands: list[Any]) -> list[Any]:
    """In a product of two views, a vector is the activations, as one token's row of an embedding is."""
    if equation.primitive.name != "dot_general" or not all(map(is_view, operands)):
        return operands
    pairs = zip(operands, equation.invars, strict=True)
    return [_values(view, atom) if len(view.shape) == 1 else view for view, atom in pairs]


def _type_of(view: View) -> Any:
    return jax.eval_shape(View.values, view)


def _values(operand: Any, atom: Any) -> Array:
    """With the variable's type, which on a mesh says how it is sharded and along which axes it varies."""
    if not is_view(operand):
        return operand
    return varying_along(atom.aval.manual_axis_type.varying, placed_as(atom.aval, View.values, operand))
