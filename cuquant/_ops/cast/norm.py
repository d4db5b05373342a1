"""RMSNorm as a step before a cast. See kernels/cast/norm.cuh."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..._formats.dtypes import float_dtype
from ..._integers import align, ceil_div, ceil_pow2
from ..._launch import WARP, Part, reads, writes
from ..._launch.tiling import FEW_THREADS, Tiling
from ..._launch.views import View
from ..._reference import norms
from ..._spec import Array, Arrays, Spec, Specs
from .options import RESIDUAL, WEIGHT

SUM = "out[1]"  # of x and the residual

_MOST_THREADS = 512  # for a row
_VALUES = 32  # that a thread usually holds
_MOST_BYTES = 128  # that a thread can hold. A row that needs more takes several rounds
_AHEAD = 2**22  # values: about what a GPU's CTAs hold at once
# The most CTAs of a lean norm that fit on a multiprocessor with no spill.
_LEAN_CTAS = 3
_LEAN_CTAS_WITH_RESIDUAL = 2


class Norm(NamedTuple):
    eps: float
    offset: float

    def results(self, inputs: Specs) -> dict[str, Spec]:
        """Any beside the normalized values."""
        if RESIDUAL.name not in inputs:
            return {}
        dtype, given = float_dtype(inputs["x"].dtype, "x"), inputs[RESIDUAL.name].dtype
        if float_dtype(given, RESIDUAL.name) != dtype:
            raise TypeError(f"residual must have the dtype of x, {dtype}, got {given}")
        return {SUM: Spec.dense(inputs["x"].shape, dtype)}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        """The normalized values, and the other `results`."""
        h = norms.summed(xp, inputs["x"], inputs.get(RESIDUAL.name))
        n = norms.normalized(xp, h, inputs.get(WEIGHT.name), self.eps, self.offset)
        return (n, h) if RESIDUAL.name in inputs else (n,)


class Normed(NamedTuple):
    """A norm in a plan, with the views of its operands."""

    norm: Norm
    views: Mapping[str, View]  # among which are any WEIGHT, RESIDUAL and SUM

    @property
    def added(self) -> list[View]:
        """The arrays that are added to x: the residual, if there is one."""
        return [self.views[RESIDUAL.name]] if RESIDUAL.name in self.views else []

    def in_tiles(self, x: View, tiles: Tiling, busy: bool = False) -> tuple[Tiling, Part, int]:
        """Lay a cast's tiles side by side along each row, in CTAs that take whole rows.

        Return that tiling, the kernels' `Norm`, and the launch's `min_ctas`. A `busy` cast has about as many
        instructions as the memory leaves time for.
        """
        width, adds = x.shape[2], bool(self.added)
        widest_usual = _MOST_THREADS * _VALUES
        is_usual = x.dtype.itemsize == 2 and x.is_aligned(tiles.pack) and width <= widest_usual

        # Some CTAs must load while others cast, so a wide row has to leave registers for them.
        is_lean = busy and is_usual and width > widest_usual // 2
        min_ctas = 0
        if is_lean:
            min_ctas = _LEAN_CTAS_WITH_RESIDUAL if adds else _LEAN_CTAS

        held = 2 * _VALUES if is_lean and not adds else _VALUES
        fragment = tiles.pack * tiles.thread_packs
        threads = _threads_for_row(width, fragment, held, tiles.threads_across)
        rows_per_cta = max(FEW_THREADS // threads, 1)
        row_tiles = tiles._replace(
            thread_rows=1, least_threads=rows_per_cta * threads, across=threads // tiles.threads_across
        )

        prefetches = is_usual and not adds and threads > WARP and (busy or threads < FEW_THREADS)
        rows_ahead = ceil_div(_AHEAD, threads * held) if prefetches else 0
        norm = self.part(x, threads, fragment, row_tiles.array)
        config = {**norm.config, "LEAN": is_lean, "ROWS_AHEAD": rows_ahead}
        return row_tiles, Part(config, norm.arguments), min_ctas

    def part(self, x: View, threads: int, values: int, array: Callable[[View, Any], Part]) -> Part:
        """Return the kernels' `Norm`, for so many threads to a row, each with so many values of a segment.

        `array(view, pointer)` describes an array that the kernel reads or writes in the same tiles as x.
        """
        dtype, width = float_dtype(x.dtype, "x"), x.shape[2]
        segments = ceil_div(width, threads * values)
        most_per_round = max(_MOST_BYTES // (values * dtype.itemsize), 1)
        rounds = ceil_div(segments, most_per_round)
        config = {
            "Value": dtype,
            "THREADS": threads,
            "SEGMENTS": ceil_div(segments, rounds),
            "ROUNDS": rounds,
            "OFFSET": bool(self.norm.offset),
        }

        def optional(name: str, pointer: Any) -> Part | None:
            return array(self.views[name], pointer) if name in self.views else None

        arguments = {
            "weight": optional(WEIGHT.name, reads),
            "residual": optional(RESIDUAL.name, reads),
            "sum": optional(SUM, writes),
            "eps": self.norm.eps,
            "offset": self.norm.offset,
            "inverse_width": 1 / width,
        }
        return Part(config, arguments)


def _threads_for_row(width: int, fragment: int, held: int, tile_threads: int) -> int:
    """Return how many threads take a row, if each holds about `held` values, in fragments of so many.

    They make whole tiles, and either whole warps or an even part of one.
    """
    fragments = max(held // fragment, 1)
    needed = ceil_div(width, fragments * fragment)
    threads = ceil_pow2(needed) if needed <= WARP else align(needed, WARP)
    return align(min(threads, _MOST_THREADS), tile_threads)
