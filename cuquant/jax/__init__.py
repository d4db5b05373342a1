"""Training in low precision: stand-ins for the products of `jax.lax`, with quantized backward passes."""

from .. import _backends

with _backends.private_jax():
    from ._products import dot_general, ragged_dot
    from ._recipes import RECIPES, Recipe

__all__ = ["RECIPES", "Recipe", "dot_general", "ragged_dot"]

dot_general.__module__ = ragged_dot.__module__ = __name__  # pickles must not depend on private names
