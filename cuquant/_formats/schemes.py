"""Quantization schemes, and the shapes that they give."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from types import MappingProxyType
from typing import Any, TypeAlias

from .._checks import check_choice
from .._integers import ceil_div
from .._spec import Shape
from .elements import ELEMENTS, Element
from .scale_rules import SCALE_RULES, ScaleRule
from .search import HALF_AND_DOUBLE, Factors

Block: TypeAlias = tuple[int | None, int | None] | None

BLOCK_SIDES = (1, 16, 32, 64, 128, 256)


def _checked_block(block: Any) -> Block:
    if block is None:
        return None
    rule = f"block must be None or (rows, columns), each None or one of {BLOCK_SIDES}, got {block!r}"
    if not isinstance(block, tuple | list) or not all(s is None or isinstance(s, Integral) for s in block):
        raise TypeError(rule)
    if len(block) != 2 or not all(side is None or side in BLOCK_SIDES for side in block):
        raise ValueError(rule)
    rows, cols = (None if side is None else int(side) for side in block)
    return rows, cols


@dataclass(frozen=True)
class Scheme:
    """How an array is quantized.

    Parameters
    ----------
    element : {"e4m3", "e5m2", "int8", "e2m1", "int4", "uint4"}
        The format of the codes. The last three are stored two to a byte. e2m1 is FP4, and uint4 has a zero
        point for each block.
    block : (int or None, int or None) or None
        The rows and columns of the last two axes that share a scale. A side is 1, a power of two from 16 to
        256, or None for the whole axis. ``block=None`` gives the whole array one scale.
    scale : {"float32", "bfloat16", "float16", "pow2", "mx", "mx_up", "nvfp4"}
        Scales of one of those three dtypes, which alone serve int4 and uint4; float32 rounded up to powers of
        two; one-byte exponents, as OCP's MX formats specify or rounded up; or e4m3 scales under one for the
        tensor, for e2m1 in blocks of 16.

    Examples
    --------
    >>> q = cuquant.quantize(np.ones((4, 64), np.float32), cuquant.Scheme("e5m2", (1, 32), "pow2"))
    >>> q.scales.shape
    (4, 2)
    """

    __module__ = "cuquant"  # pickles must not depend on private names

    element: str = "e4m3"
    block: Block = (1, 128)
    scale: str = "float32"

    def __post_init__(self) -> None:
        check_choice("element", self.element, ELEMENTS)
        check_choice("scale", self.scale, SCALE_RULES)
        object.__setattr__(self, "block", _checked_block(self.block))
        rule, rules = rule_of(self), element_of(self).rules
        if rules and self.scale not in rules:
            raise ValueError(f"scale must be one of {rules} for element {self.element!r}, got {self.scale!r}")
        if rule.floats_only and element_of(self).is_integer:
            raise ValueError(f"element must be a float format for scale={self.scale!r}, got {self.element!r}")
        if rule.element and (self.element != rule.element or self.block not in rule.blocks):
            raise ValueError(
                f"scale={self.scale!r} needs element {rule.element!r} and a block in {rule.blocks}, "
                f"got {self}"
            )


def element_of(scheme: Scheme) -> Element:
    return ELEMENTS[scheme.element]


def rule_of(scheme: Scheme) -> ScaleRule:
    return SCALE_RULES[scheme.scale]


def scale_names(scheme: Scheme) -> tuple[str, ...]:
    """The arrays that go with the codes, by their names in a `Quantized`."""
    if rule_of(scheme).two_levels:
        return "scales", "tensor_scale"
    return ("scales", "zero_points") if element_of(scheme).has_zero_point else ("scales",)


def tensor_scale_name(scheme: Scheme) -> str | None:
    """Which of them is one scale for the whole array or, in a stack, for each matrix."""
    if scheme.block is None:
        return "scales"
    return "tensor_scale" if rule_of(scheme).two_levels else None


def factors_of(scheme: Scheme) -> Factors:
    """What a search tries."""
    if not (factors := element_of(scheme).search):
        served = tuple(name for name, element in ELEMENTS.items() if element.search)
        raise ValueError(f"search=True needs a 4-bit element, one of {served}, got {scheme}")
    return HALF_AND_DOUBLE if rule_of(scheme).powers_of_two else factors


SCHEMES: Mapping[str, Scheme] = MappingProxyType(
    {
        "fp8": Scheme(),
        "int8": Scheme("int8"),
        "fp8_block": Scheme(block=(128, 128)),
        "fp8_row": Scheme(block=(1, None)),
        "int8_row": Scheme("int8", (1, None)),
        "fp8_tensor": Scheme(block=None),
        "mxfp8": Scheme("e4m3", (1, 32), "mx"),
        "mxfp8_up": Scheme("e4m3", (1, 32), "mx_up"),
        "mxfp4": Scheme("e2m1", (1, 32), "mx"),
        "nvfp4": Scheme("e2m1", (1, 16), "nvfp4"),
        "int4": Scheme("int4", (1, 128), "bfloat16"),
        "uint4": Scheme("uint4", (1, 128), "bfloat16"),
    }
)


def as_scheme(scheme: str | Scheme) -> Scheme:
    if isinstance(scheme, Scheme):
        return scheme
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        check_choice("scheme, unless it is a Scheme,", scheme, SCHEMES)
    return SCHEMES[scheme]


def scheme_name(scheme: Scheme) -> str:
    """As a table shows it."""
    for name, known in SCHEMES.items():
        if scheme == known:
            return name
    if scheme.element in ("int4", "uint4") and scheme.block and scheme.block[0] == 1 and scheme.block[1]:
        return f"{scheme.element} in groups of {scheme.block[1]}"
    return repr(scheme)


def spans_matrix(block: Block) -> bool:
    """Whether all the values of a matrix share one scale."""
    return block is None or block == (None, None)


def widest_side(length: int) -> int:
    """Of a block, among those that divide `length`."""
    return max(side for side in BLOCK_SIDES if length % side == 0)


def codes_shape(shape: Shape, scheme: Scheme) -> Shape:
    return *shape[:-1], ceil_div(shape[-1], element_of(scheme).per_byte)


def values_shape(codes: Shape, scheme: Scheme, odd: bool) -> Shape:
    """`odd` says that the last half of each row's last byte is padding."""
    return *codes[:-1], codes[-1] * element_of(scheme).per_byte - odd


def scales_shape(shape: Shape, block: Block) -> Shape:
    """The shape of the scales of an array. Rank 1 is one row."""
    if block is None:
        return ()
    axes = shape[-2:]
    sides = block[-len(axes) :]
    return shape[:-2] + tuple(ceil_div(n, side) if side else 1 for n, side in zip(axes, sides, strict=True))
