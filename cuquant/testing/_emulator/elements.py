"""Which arrays a pointer takes: those of its own type, and those that kernels reinterpret on purpose."""

import numpy as np

from ..._spec import VECTOR_BYTES
from .launch import Element

_NAMES = {"f": "float", "E": "bfloat", "i": "int", "u": "uint", "c": "complex"}
_INTEGERS = "iu"


def takes(wanted: Element, dtype: np.dtype) -> bool:
    given = _element_of(dtype)
    if _is_untyped(wanted) or _is_untyped(given):
        return True
    if wanted.lanes > 1 and (wanted.kind in _INTEGERS or (wanted.kind, wanted.size) == ("f", 4)):
        # Such vectors move values of any kind. Wider values are a mistake, except as 16 bytes of bits.
        are_bits = wanted.kind in _INTEGERS and wanted.size * wanted.lanes == VECTOR_BYTES
        return given.size <= wanted.size or (are_bits and (wanted.kind == "u" or given.kind == "f"))
    if wanted.kind in _INTEGERS and given.kind in _INTEGERS:
        return wanted.size == given.size
    if wanted.kind in _INTEGERS:  # an unsigned one holds the bits of a float, or of several
        return wanted.kind == "u" and given.size <= wanted.size
    if given.kind in _INTEGERS:  # the bits of floats, above all of narrow ones that NumPy or CuPy lacks
        return wanted.size == given.size and (given.kind == "u" or given.size == 2)
    return wanted.size == given.size and (wanted.kind == "E") == (given.kind == "E")


def name_of(element: Element) -> str:
    """The dtype that it is made for."""
    return f"{_NAMES[element.kind]}{8 * element.size * (element.lanes if element.kind == 'c' else 1)}"


def _is_untyped(element: Element) -> bool:
    """Whether it is a struct, void or bytes."""
    return element.kind == "V" or (element.kind in _INTEGERS and element.size == 1)


def _element_of(dtype: np.dtype) -> Element:
    if dtype.kind == "c":
        return Element("f", dtype.itemsize // 2, 2)
    if dtype.kind in "iumM":
        return Element("u" if dtype.kind == "u" else "i", dtype.itemsize, 1)
    if "float" in dtype.name:  # those of ml_dtypes have other kinds
        return Element("E" if dtype.name == "bfloat16" else "f", dtype.itemsize, 1)
    return Element("b" if dtype.kind == "b" else "V", dtype.itemsize, 1)
