"""RMSNorm as a step before a cast. See kernels/cast/norm.cuh."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..._formats.dtypes import float_dtype
from ..._integers import align, ceil_div, ceil_pow2
from ..._launch import Part, reads, writes
from ..._launch.tiling import FEW_THREADS, Tiling
from ..._launch.views import View
from ..._reference import norms
from ..._spec import Array, Arrays, Spec, Specs
from .options import RESIDUAL, WEIGHT

SUM = "out[1]"  # of x and the residual
_MOST_THREADS = 512
_VALUES, _MOST_BYTES = 32, 128  # that a thread holds
_AHEAD = 2**22  # values: about what a GPU's CTAs hold at once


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
    """A norm in a plan."""

    norm: Norm
    views: Mapping[str, View]  # among which are any WEIGHT, RESIDUAL and SUM

    @property
    def added(self) -> list[View]:
        """The residual, if there is one."""
        return [self.views[RESIDUAL.name]] if RESIDUAL.name in self.views else []

    def in_tiles(self, x: View, tiles: Tiling, busy: bool = False) -> tuple[Tiling, Part, int]:
        """Tiles of one row each, side by side in a CTA that takes whole rows, and its `min_ctas`.

        A `busy` cast has about as many instructions as the memory leaves time for.
        """
        width, values = x.shape[2], tiles.pack * tiles.thread_packs
        usual = x.dtype.itemsize == 2 and x.is_aligned(tiles.pack) and width <= _MOST_THREADS * _VALUES
        # Some CTAs must load while others cast, so a wide row has to leave registers for them.
        lean = busy and usual and width > _MOST_THREADS * _VALUES // 2
        held = 2 * _VALUES if lean and not self.added else _VALUES
        threads = ceil_div(width, values * max(held // values, 1))
        threads = ceil_pow2(threads) if threads <= 32 else align(threads, 32)
        threads = align(min(threads, _MOST_THREADS), tiles.threads_across)
        tiles = tiles._replace(
            thread_rows=1,
            least_threads=threads * max(FEW_THREADS // threads, 1),
            across=threads // tiles.threads_across,
        )
        config, arguments = self.part(x, threads, values, tiles.array)
        prefetches = usual and not self.added and threads > 32 and (busy or threads < FEW_THREADS)
        ahead = ceil_div(_AHEAD, threads * held) if prefetches else 0
        min_ctas = (2 if self.added else 3) if lean else 0  # the most that fit with no spill
        return tiles, Part({**config, "LEAN": lean, "ROWS_AHEAD": ahead}, arguments), min_ctas

    def part(self, x: View, threads: int, values: int, array: Callable[[View, Any], Part]) -> Part:
        """For so many threads to a row, each with so many values of a segment."""
        dtype, width = float_dtype(x.dtype, "x"), x.shape[2]
        segments = ceil_div(width, threads * values)
        rounds = ceil_div(segments, max(_MOST_BYTES // (values * dtype.itemsize), 1))
        config = {
            "Value": dtype,
            "THREADS": threads,
            "SEGMENTS": ceil_div(segments, rounds),
            "ROUNDS": rounds,
        }
        weight, residual, total = map(self.views.get, (WEIGHT.name, RESIDUAL.name, SUM))
        arguments = {
            "weight": weight and array(weight, reads),
            "residual": residual and array(residual, reads),
            "sum": total and array(total, writes),
            "eps": self.norm.eps,
            "offset": self.norm.offset,
            "inverse_width": 1 / width,
        }
        return Part(config | {"OFFSET": bool(self.norm.offset)}, arguments)
