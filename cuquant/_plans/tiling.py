"""How a cast divides an array among threads. kernels/tile.cuh explains the terms."""

from collections.abc import Sequence
from typing import NamedTuple

from .._formats import Block, Shape
from .._integers import align, ceil_div, ceil_pow2, clamp
from .launch import Arguments, Plan, divisor, index_type
from .operands import View

_THREADS = 256
_REGISTER_BYTES = 128 * 1024  # what one thread block can hold of a tile
_PACK = 16  # elements that make one vector of codes


class Tiling(NamedTuple):
    pack: int
    team_cols: int
    team_rows: int = 1
    thread_rows: int = 1
    thread_packs: int = 1
    span: int = 0  # the columns of a rotated tile, which its packs need not cover exactly
    least_threads: int = _THREADS
    whole_rows: bool = False  # it is as wide as the array

    @property
    def rows(self) -> int:
        return self.team_rows * self.thread_rows

    @property
    def covered(self) -> int:
        return self.team_cols * self.thread_packs * self.pack

    @property
    def cols(self) -> int:
        return self.span or self.covered

    @property
    def team(self) -> int:
        return self.team_rows * self.team_cols

    @property
    def threads(self) -> int:
        return self.team * max(self.least_threads // self.team, 1)

    def defines(self, **views: View) -> dict[str, object]:
        """The tiling's constants, and for each named view those of a `Tiled`."""
        fields = "pack", "team_cols", "team_rows", "thread_rows", "thread_packs", "whole_rows"
        defines: dict[str, object] = {name.upper(): getattr(self, name) for name in fields}
        defines["TILE_COLS"] = self.cols
        for name, view in views.items():
            transposed = view.is_transposed and self.thread_rows > 1
            # Transposed packs are short and many: shifting each would cost more than it saves.
            access = (
                view.transposed.access(self.thread_rows, shift=False)
                if transposed
                else view.access(self.pack)
            )
            defines |= {
                f"{name}_TYPE": view.dtype,
                f"{name}_ACCESS": access,
                f"{name}_TRANSPOSED": transposed,
            }
        return defines

    def counts(self, shape: Shape) -> Shape:
        """Tiles along each axis. An empty axis has one, as a whole-axis block still needs its scale."""
        return shape[0], ceil_div(max(shape[1], 1), self.rows), ceil_div(max(shape[2], 1), self.cols)

    def jobs(self, shape: Shape, masked: bool = False) -> int:
        """For thread blocks. Under a mask, none takes tiles of two batches."""
        (batches, down, across), teams = self.counts(shape), self.threads // self.team
        return (
            batches * ceil_div(down * across, teams) if masked else ceil_div(batches * down * across, teams)
        )

    def holds(self, block: Block, width: int) -> bool:
        """Whether a tile holds whole blocks. The row count plays no part, so a new one compiles nothing."""
        rows, cols = block or (None, None)
        return (
            rows is not None
            and rows <= self.rows
            and min(cols or width, width) <= min(self.cols, self.covered)
        )

    def launch(
        self,
        plan: Plan,
        name: str,
        defines: dict[str, object],
        shape: Shape,
        *,
        reads: Sequence[int | None],
        writes: Sequence[int | None],
        arguments: Arguments,
        blocks: int | None = None,
        shared_bytes: int = 0,
    ) -> None:
        """Give each tile a team, unless so many `blocks` share them out as the kernel runs.

        The kernel's arguments begin with a `Shape` and a `Grid`.
        """
        batches, down, across = self.counts(shape)
        plan.launch(
            name,
            defines | {"TILE_INDEX": index_type(batches * down * across)},
            blocks=self.jobs(shape) if blocks is None else blocks,
            shared_bytes=shared_bytes,
            threads=self.threads,
            reads=reads,
            writes=writes,
            arguments=[shape, divisor(down), divisor(across), arguments],
        )


LONG_ROW = Tiling(_PACK, team_cols=512, thread_packs=2)  # a piece of a row that takes two passes
FOLD = Tiling(8, team_cols=4, team_rows=64, thread_rows=4)  # down the columns of partial maxima


def for_quantize(x: View, codes: View, block: Block, gated: bool, two_passes: bool = False) -> Tiling:
    """A tiling that holds whole blocks, where they fit in registers. `two_passes` need whole warps."""
    rows, cols = block or (None, None)
    width, itemsize = x.shape[2], min(x.dtype.itemsize, 4) * (2 if gated else 1)
    packs = ceil_div(max(width, 1), _PACK)
    transposed = x.is_transposed or codes.is_transposed
    aligned = x.access(_PACK) == codes.access(_PACK) == "Access::Aligned"
    if rows == 1 and not transposed:
        if cols is not None:
            if aligned and itemsize == 2 and 128 <= cols <= width:
                # Small thread blocks spread a few rows over more multiprocessors.
                return Tiling(_PACK, cols // (2 * _PACK), thread_packs=2, least_threads=_THREADS // 2)
            if aligned and itemsize == 2 and 16 <= cols < 128:
                return _small_blocks(cols, codes)
            # Shifted stores pay at both ends of a team's run, so those runs are long.
            return Tiling(_PACK, min(ceil_div(cols, _PACK) if aligned else 32, ceil_pow2(packs)))
        if width * itemsize > _REGISTER_BYTES:
            return LONG_ROW
        return _one_row(max(packs, 32) if two_passes else packs, itemsize)
    if x.joined:
        return LONG_ROW

    # Short packs load whole sectors at once, and need fewer divisions where each column has a scale.
    # Long ones have less to shift.
    pack, thread_rows = (8, 8) if cols == 1 or transposed else (8 if aligned else _PACK, 4)
    team_cols = min(max(cols or 1, 128), ceil_pow2(packs) * _PACK) // pack
    if rows in (1, None) or cols is None or rows * team_cols * pack * itemsize > _REGISTER_BYTES:
        team_rows = _THREADS // team_cols
        if rows not in (1, None):
            team_rows = min(team_rows, rows // thread_rows)
            team_cols = _THREADS // team_rows
        return Tiling(pack, team_cols, team_rows, thread_rows)
    thread_rows = max(thread_rows, rows * team_cols // 512)
    return Tiling(pack, team_cols, rows // thread_rows, thread_rows)


def _small_blocks(cols: int, codes: View) -> Tiling:
    """Finding its place costs a thread as much as 16 elements do, so it takes 32."""
    if codes.bits == 4 and codes.access(2 * _PACK) == "Access::Aligned":
        return Tiling(2 * _PACK, ceil_div(cols, 2 * _PACK))
    return Tiling(_PACK, cols // _PACK, thread_rows=2)


def _one_row(packs: int, itemsize: int) -> Tiling:
    if packs <= 32:
        return Tiling(_PACK, ceil_pow2(packs))
    thread_packs = clamp(ceil_div(packs, _THREADS), 2, 8 // itemsize)
    thread_packs = max(thread_packs, ceil_div(packs, 512))
    return Tiling(_PACK, align(ceil_div(packs, thread_packs), 32), thread_packs=thread_packs)


def for_elementwise(
    source: View, target: View, *, down_columns: bool = False, paired_rows: bool = False
) -> Tiling:
    """A tiling that writes whole vectors, with several loads in flight a thread."""
    pack = 16 // target.dtype.itemsize
    packs = 128 if target.joined else ceil_pow2(ceil_div(target.shape[2], pack))
    if source.is_transposed or target.is_transposed:
        return Tiling(16, min(packs, 4), 8, pack)
    if down_columns or packs < 32:
        return Tiling(pack, min(packs, 32), thread_rows=4)
    if paired_rows:
        return Tiling(pack, 32, thread_rows=2)
    return Tiling(pack, min(packs // 2, 32), thread_packs=2)
