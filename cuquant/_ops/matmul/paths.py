"""The ways in which a pair of operands reaches the tensor cores."""

from collections.abc import Callable
from typing import NamedTuple

from ..._formats.dtypes import BFLOAT16
from ..._formats.schemes import Scheme, element_of
from ..._launch import Gpu
from ..._spec import DType
from .arguments import STEP_BYTES, has_mma

# Widening FP8 in software about doubles a product's time. From here on, dequantizing costs less than that.
_LEAST_ROWS_TO_DEQUANTIZE = 256


class Pair(NamedTuple):
    """The operands' schemes, or None for a plain one, and the dtype that values are rounded to."""

    a: Scheme | None
    b: Scheme | None
    working: DType
    rows: int  # of a, for each matrix of b


class Path(NamedTuple):
    """Which operands the kernel reads as codes. The others are plain, or are dequantized before it."""

    takes: Callable[[Gpu, Pair], bool]
    reads_codes_of_a: bool
    reads_codes_of_b: bool


def multiplies_codes(a: Scheme | None, b: Scheme | None) -> bool:
    """Whether the tensor cores take these codes as they are, with each step inside one block."""
    if a is None or b is None:
        return False
    elements = element_of(a), element_of(b)
    are_bytes = all(element.per_byte == 1 for element in elements)
    are_alike = elements[0].is_integer == elements[1].is_integer
    return are_bytes and are_alike and all((_block_cols(s) or STEP_BYTES) % STEP_BYTES == 0 for s in (a, b))


def _is_widened_too_often(gpu: Gpu, pair: Pair) -> bool:
    """Whether FP8 codes are better dequantized once, since the tensor cores take bfloat16 but not them."""
    is_float8 = pair.b is not None and element_of(pair.b).per_byte == 1 and not element_of(pair.b).is_integer
    lacks_float8 = has_mma(gpu, BFLOAT16) and gpu.arch < 89
    return is_float8 and lacks_float8 and pair.rows >= _LEAST_ROWS_TO_DEQUANTIZE


def _decodes_weights(gpu: Gpu, pair: Pair) -> bool:
    """Whether a kernel can decode b in registers. An instruction's 16 columns must share a scale."""
    return pair.b is not None and _block_cols(pair.b) != 1 and has_mma(gpu, pair.working)


def _block_cols(scheme: Scheme) -> int | None:
    return scheme.block[1] if scheme.block else None


CODES = Path(lambda gpu, pair: multiplies_codes(pair.a, pair.b), reads_codes_of_a=True, reads_codes_of_b=True)
DECODED = Path(_decodes_weights, reads_codes_of_a=False, reads_codes_of_b=True)
PLAIN = Path(lambda gpu, pair: True, reads_codes_of_a=False, reads_codes_of_b=False)


def choose(gpu: Gpu, pair: Pair) -> Path:
    """The fastest path that takes a pair."""
    if _is_widened_too_often(gpu, pair):
        return PLAIN
    return next(path for path in (CODES, DECODED, PLAIN) if path.takes(gpu, pair))
