"""How a transform is shared out among levels and threads. See kernels/hadamard/transform.cuh."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..._formats.matrices import Transform
from ..._launch import Part, Plan, reads
from .levels import FirstLevel, RegisterLevel
from .sizes import VALUE_BYTES
from .tables import WORD_BITS, Signs

BARRIER_BYTES = 16  # of shared memory after a tile, where a CTA of a cluster waits for its values


class Schedule(NamedTuple):
    """Three levels that take a tile through a transform, and the threads that run them."""

    first: FirstLevel
    middle: RegisterLevel
    last: RegisterLevel
    unit: int  # the values of some whole blocks, within which every level's groups lie
    tile: int  # values
    threads: int  # for a tile
    min_ctas: int = 0  # that the registers of a multiprocessor must hold
    prefetch: int = 0  # how many tiles ahead to prefetch, if the input allows that
    padding: int = 0  # values after each unit in shared memory
    breadth: int = 1  # how many columns are transformed side by side
    cluster: int = 1  # the CTAs whose tiles make one unit

    @property
    def shared_bytes(self) -> int:
        units = self.tile // self.unit
        values = self.tile + units * self.padding
        return VALUE_BYTES * values + (BARRIER_BYTES if self.cluster > 1 else 0)

    def part(
        self,
        plan: Plan,
        transform: Transform,
        signs: Signs,
        *,
        prefetch: int | None = None,
        live: int | None = None,
    ) -> Part:
        """Return the kernels' `Transform`, and add its table to the plan.

        A kernel that cannot prefetch as the schedule says, or that counts in rows, gives its own `prefetch`.
        `live` is how much of a unit is needed after the first level, if that is not all of it.
        """
        matrix = _matrix_table(self.first, transform._replace(seed=None))
        flips, sign_period = self._sign_table(transform, signs)
        config = {
            "First": self.first.config(transform),
            "Middle": self.middle.config(transform),
            "Last": self.last.config(transform),
            "UNIT": self.unit,
            "TILE": self.tile,
            "THREADS": self.threads,
            "PADDING": self.padding,
            "CLUSTER": self.cluster,
            "PREFETCH_DISTANCE": self.prefetch if prefetch is None else prefetch,
            "LIVE": live or self.unit,
            "SIGNS": signs.constant,
            "SIGNS_START": 8 * len(matrix) // WORD_BITS,
            "SIGN_PERIOD": sign_period,
        }
        table = matrix + flips
        arguments = {"table": {"words": reads(plan.table(table))}} if table else {}
        return Part(config, arguments)

    def launch(
        self, plan: Plan, file: str, config: dict[str, Any], arguments: dict[str, Any], tiles: int
    ) -> None:
        """Launch a kernel with a CTA for each tile."""
        plan.launch(
            file,
            config,
            arguments,
            ctas=tiles,
            threads=self.threads,
            shared_bytes=self.shared_bytes,
            min_ctas=self.min_ctas,
            cluster=self.cluster,
        )

    def _sign_table(self, transform: Transform, signs: Signs) -> tuple[bytes, int]:
        """Return the signs as their level reads them, and after how many positions they repeat."""
        if signs is Signs.NONE:
            return b"", 1
        level = self.first if signs is Signs.BEFORE else self.last
        flips = np.repeat(transform.flips(), self.breadth)
        return level.sign_words(flips).tobytes(), level.sign_period(len(flips))


def signs_of(transform: Transform) -> Signs:
    """Return when a transform's signs apply: to its input, or to the output of its transpose."""
    if transform.seed is None:
        return Signs.NONE
    return Signs.AFTER if transform.transposed else Signs.BEFORE


@lru_cache(maxsize=64)
def _matrix_table(first: FirstLevel, transform: Transform) -> bytes:
    """Return the matrix that tensor cores multiply by. A register level has its own compiled in."""
    if isinstance(first, RegisterLevel):
        return b""
    return first.matrix_words(transform).tobytes()
