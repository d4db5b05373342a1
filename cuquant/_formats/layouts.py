"""The ways in which scales lie in memory."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from .._checks import check_choice
from .._integers import align, ceil_div
from .._spec import DType, Shape, Spec
from .dtypes import E8M0
from .schemes import Scheme, rule_of, scales_shape


@dataclass(frozen=True, eq=False)
class Layout:
    """In C order, or `by_columns`. Each matrix is padded to these `multiples` of rows and columns."""

    name: str
    by_columns: bool = False
    multiples: tuple[int, int] = (1, 1)

    addressing = "Strided"  # in kernels/formats/layouts.cuh
    scale_type: ClassVar[DType | None] = None  # of one scale, unless the array has that dtype
    is_tiled = False  # a matrix is one run of whole tiles, and so has one axis

    def check(self, scheme: Scheme) -> None:
        if self is not ROW and scheme.block is None:
            raise ValueError(f"layout must be 'row' for a whole-array block, got {self.name!r}")

    def spec(self, values: Shape, scheme: Scheme) -> Spec:
        """New scales for an array of this shape."""
        return self._spec(scales_shape(values, scheme.block), rule_of(scheme).dtype)

    def _spec(self, shape: Shape, dtype: DType) -> Spec:
        if not self.by_columns or len(shape) < 2:
            return Spec.dense(shape, dtype)
        *batch, rows, cols = shape
        height = align(rows, self.multiples[0])
        padded = Spec.dense((*batch, height, cols), dtype, (*range(len(batch)), len(batch) + 1, len(batch)))
        return padded._replace(shape=shape, spare_rows=height - rows)


class _Packed(Layout):
    addressing, scale_type = "Packed", E8M0

    def check(self, scheme: Scheme) -> None:
        super().check(scheme)
        if not rule_of(scheme).powers_of_two:
            raise ValueError(
                f"layout 'packed' holds only exponents, so it needs scale='pow2' or MX, got {scheme}"
            )

    def _spec(self, shape: Shape, dtype: DType) -> Spec:
        return super()._spec((*shape[:-1], ceil_div(shape[-1], 4)), np.dtype(np.int32))


class _Swizzled(Layout):
    addressing, is_tiled = "Swizzled", True

    def check(self, scheme: Scheme) -> None:
        super().check(scheme)
        if rule_of(scheme).dtype.itemsize != 1:
            raise ValueError(
                f"layout 'swizzled' holds one byte a scale, so it needs MX or NVFP4, got {scheme}"
            )

    def _spec(self, shape: Shape, dtype: DType) -> Spec:
        rows, cols = map(align, (1, *shape)[-2:], self.multiples)
        return Spec.dense((*shape[:-2], rows * cols), dtype)


ROW = Layout("row")
LAYOUTS = {
    "row": ROW,
    "column": Layout("column", by_columns=True, multiples=(4, 1)),
    "packed": _Packed("packed", by_columns=True, multiples=(4, 4)),
    "swizzled": _Swizzled("swizzled", multiples=(128, 4)),
}
TIGHT_COLUMN = Layout("tight column", by_columns=True)  # SGLang's, when TMA is not asked for


def checked_layout(name: str, scheme: Scheme) -> Layout:
    check_choice("layout", name, LAYOUTS)
    LAYOUTS[name].check(scheme)
    return LAYOUTS[name]
