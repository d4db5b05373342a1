"""For JAX models: quantizing their weights, and training them with quantized products."""

from .. import _backends

with _backends.private_jax():
    from ._params import quantize_params
    from ._products import dot_general, ragged_dot
    from ._recipes import RECIPES, Recipe
    from ._running import with_quantized

__all__ = ["RECIPES", "Recipe", "dot_general", "quantize_params", "ragged_dot", "with_quantized"]

for _function in dot_general, quantize_params, ragged_dot, with_quantized:
    _function.__module__ = __name__  # pickles must not depend on private names
