"""How each of a layer's three products is quantized."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TypeAlias

from .._checks import check_choice
from .._formats.rotations import Rotation
from .._formats.schemes import Scheme, as_scheme

Pair: TypeAlias = tuple[str | Scheme | None, str | Scheme | None]


@dataclass(frozen=True)
class Recipe:
    """The schemes of a product ``y = x @ w``, and of the two that make its gradients from `dy`.

    Each operand is quantized from its original values, along the axis that the product sums. None leaves it
    alone.

    Parameters
    ----------
    forward : pair of str, Scheme or None
        For `x` and `w`.
    dgrad : pair
        For `dy` and `w`, which give the gradient of `x`.
    wgrad : pair
        For `x` and `dy`, which give the gradient of `w`.
    wgrad_rotation : Rotation, optional
        Rotates those two along the tokens, which are padded with zeros to its block. That must be a number.
    stochastic : bool
        Round `dy` at random, which needs a key.

    Examples
    --------
    >>> weights_only = cuquant.jax.Recipe((None, "int4"), (None, "int4"), (None, None))
    >>> weights_only.forward[1].element
    'int4'
    """

    __module__ = "cuquant.jax"  # pickles must not depend on private names

    forward: Pair
    dgrad: Pair
    wgrad: Pair
    wgrad_rotation: Rotation | None = None
    stochastic: bool = False

    def __post_init__(self) -> None:
        for name in "forward", "dgrad", "wgrad":
            if not isinstance(pair := getattr(self, name), tuple | list) or len(pair) != 2:
                raise TypeError(
                    f"{name} must be a pair of schemes, either of which may be None, got {pair!r}"
                )
            object.__setattr__(self, name, tuple(None if s is None else as_scheme(s) for s in pair))
        if (rotation := self.wgrad_rotation) is not None:
            if not isinstance(rotation, Rotation):
                raise TypeError(f"wgrad_rotation must be a Rotation or None, got {rotation!r}")
            if not isinstance(rotation.block, int):
                raise ValueError(f"wgrad_rotation needs a block that is a number, as 16 is, got {rotation}")
        if not isinstance(self.stochastic, bool):
            raise TypeError(f"stochastic must be True or False, got {self.stochastic!r}")


_WIDE_RANGE, _SQUARE_NVFP4 = Scheme("e5m2", None), Scheme("e2m1", (16, 16), "nvfp4")

RECIPES: Mapping[str, Recipe] = MappingProxyType(
    {
        "fp8": Recipe(("fp8", "fp8_block"), ("fp8", "fp8_block"), ("fp8", "fp8")),
        "fp8_tensor": Recipe(("fp8_tensor",) * 2, (_WIDE_RANGE, "fp8_tensor"), ("fp8_tensor", _WIDE_RANGE)),
        "int8": Recipe(("int8_row",) * 2, ("int8_row",) * 2, (None, None)),
        "mxfp8": Recipe(("mxfp8_up",) * 2, ("mxfp8_up",) * 2, ("mxfp8_up",) * 2),
        "nvfp4": Recipe(
            ("nvfp4", _SQUARE_NVFP4), ("nvfp4", _SQUARE_NVFP4), ("nvfp4",) * 2, Rotation(16, seed=0), True
        ),
    }
)


def as_recipe(recipe: str | Recipe) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    check_choice("recipe, unless it is a Recipe,", recipe, RECIPES)
    return RECIPES[recipe]
