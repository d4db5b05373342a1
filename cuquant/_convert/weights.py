"""The weights that a calibration rounds, and where their parts go in the new checkpoint."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from .._api.quantize import dequantize, quantize
from .._calibration.factors import NotFinite
from .._calibration.rounding import rounded
from .._calibration.statistics import Statistics
from .._checkpoints.conversion import Conversion
from .._checkpoints.errors import ModelError
from .._checkpoints.write import Put
from .._models.layout import Projection
from .._spec import Array
from .running import Runner


class Rounder:
    """Rounds the weights that a plan converts, and has each written at once."""

    def __init__(self, plan: Conversion, put: Put) -> None:
        assert plan.writer
        self._name, self._scheme, self._put = plan.source.name, plan.writer.scheme, put
        self._converted = set(plan.converted)

    def tensors_of(self, projection: Projection, expert: int | None = None) -> dict[str, int]:
        """The rows of each tensor in a matrix, if those convert. Layers that are joined all do, or none."""
        if projection.experts and projection.stack_name in self._converted:
            return {projection.stack_name: projection.shape[1]}
        tensors = {f"{module}.weight": rows for module, rows in projection.names(expert).items()}
        return tensors if self.converts(next(iter(tensors))) else {}

    def converts(self, name: str) -> bool:
        return name in self._converted

    def calibrated(self, weight: Array, tensors: dict[str, int], statistics: Statistics) -> Array:
        """Round these tensors as one matrix, so that they share any tensor scale, and give its new values."""
        try:
            q = rounded(weight, self._scheme, statistics)
        except NotFinite:
            raise ModelError(
                f"{self._name}: the inputs of {next(iter(tensors))} overflow on the text to calibrate on"
            ) from None
        for (name, rows), end in zip(tensors.items(), accumulate(tensors.values()), strict=True):
            self._put(name, weight[end - rows : end], q[end - rows : end])
        return dequantize(q)

    def nearest(self, weight: Array) -> Array:
        """The values that a matrix would have got with no calibration."""
        return dequantize(quantize(weight, self._scheme))


class Weight(NamedTuple):
    """One matrix of a layer, or its experts' stack."""

    projection: Projection
    original: Array  # in float32
    rounder: Rounder
    runner: Runner

    @property
    def converts(self) -> bool:
        return bool(self.rounder.tensors_of(self.projection, 0 if self.projection.experts else None))

    def calibrated(self, statistics_of: Callable[[Array, int], Statistics]) -> Array:
        """`statistics_of` takes a matrix and its expert's number. It is not called if nothing converts."""

        def of_matrix(matrix: Array, expert: int | None) -> Array:
            tensors = self.rounder.tensors_of(self.projection, expert)
            return self.rounder.calibrated(matrix, tensors, statistics_of(matrix, expert or 0))

        return self._each_matrix(of_matrix)

    def nearest(self) -> Array:
        return self._each_matrix(lambda matrix, _: self.rounder.nearest(matrix))

    def _each_matrix(self, new_values: Callable[[Array, int | None], Array]) -> Array:
        if not self.converts:
            return self.original
        if not self.projection.experts:
            return new_values(self.original, None)
        stack = self.runner.xp.empty(self.original.shape, self.runner.dtype)
        for expert, matrix in enumerate(self.original):
            stack[expert] = new_values(matrix, expert).astype(stack.dtype)
        return stack
