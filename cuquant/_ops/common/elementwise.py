"""Operations on each element alone, and the copies that other plans make with their kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..._formats.dtypes import FLOAT32, float_dtype
from ..._launch import Plan, reads, tiling, writes
from ..._launch.views import View, as_one_row, copy, folded
from ..._reference import floats
from ..._spec import Array, Arrays, Spec, Specs
from ..base import Buffers, Operation, Orders, Partitioning, Stack, by_rows


class _Elementwise(Operation):
    @property
    def orders(self) -> Orders:
        return {"x": None}

    def partitioning(self, inputs: Specs) -> Partitioning:
        return by_rows(inputs["x"], 1)

    def stack(self, inputs: Specs) -> Stack:
        return Stack(self, {"x": inputs["x"].shape})


@dataclass(frozen=True)
class CeilToPow2(_Elementwise):
    """Rounds each magnitude up to a power of two."""

    def results(self, inputs: Specs) -> dict[str, Spec]:
        float_dtype(inputs["x"].dtype, "x")
        return {"out": Spec.dense(inputs["x"].shape, FLOAT32)}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        return (floats.ceil_to_pow2(xp, inputs["x"]),)

    def plan(self, plan: Plan, operands: Buffers) -> None:
        if operands["out"].spec.size:
            with folded(plan, {"x": operands["x"]}, {"y": operands["out"]}) as views:
                _launch(plan, views["x"], views["y"], ceil=True)


@dataclass(frozen=True)
class Copy(_Elementwise):
    """Copies into C order. CuPy's own copy cannot take float8."""

    def results(self, inputs: Specs) -> dict[str, Spec]:
        return {"out": Spec.dense(inputs["x"].shape, inputs["x"].dtype)}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        return (inputs["x"].copy(),)

    def plan(self, plan: Plan, operands: Buffers) -> None:
        copy(plan, operands["x"], operands["out"])


CEIL_TO_POW2, COPY = CeilToPow2(), Copy()


def read_by_rows(plan: Plan, x: View) -> View:
    """A transform reads and writes along rows, so a transposed array costs it a copy."""
    if not x.is_transposed or x.masked:
        return x
    rows = View.dense(plan.scratch(x.shape, float_dtype(x.dtype, "x")))
    _launch(plan, x, rows, ceil=False)
    return rows


@contextmanager
def written_by_rows(plan: Plan, y: View) -> Iterator[View]:
    """Give a view to write by rows, which is copied to `y` afterwards if that is transposed."""
    rows = View.dense(plan.scratch(y.shape, y.dtype)) if y.is_transposed else y
    yield rows
    if y.is_transposed:
        _launch(plan, rows, y, ceil=False)


def convert(plan: Plan, x: View, y: View) -> None:
    """Copy between any two float dtypes."""
    _launch(plan, x, y, ceil=False)


def _launch(plan: Plan, x: View, y: View, *, ceil: bool) -> None:
    x, y = as_one_row(x, y)
    tiles = tiling.for_elementwise(x, y)
    arguments = {"x": tiles.array(x, reads), "y": tiles.array(y, writes)}
    tiles.launch(plan, "common/elementwise", x.shape, {"CEIL": ceil}, arguments)
