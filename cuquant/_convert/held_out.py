"""Measures a calibration on the part of the text that it did not see."""

from typing import NamedTuple, cast

from .._api.layers import Linear, linear
from .._formats.dtypes import FLOAT32
from .._models.evaluation import Scores
from .._models.layers import Layer
from .._spec import Array
from .running import Runner

_LOGITS_AT_ONCE = 512  # rows


class Divergences(NamedTuple):
    """The mean KL divergence from the original model, in nats."""

    tokens: int
    nearest: float
    calibrated: float

    def __str__(self) -> str:
        return (
            f"KL from the original, on {self.tokens} tokens that were kept aside: "
            f"{self.nearest:.3g} before calibration, {self.calibrated:.3g} after"
        )


class HeldOut:
    """Takes some windows through three versions of a model: original, rounded to nearest and calibrated."""

    def __init__(self, runner: Runner, windows: list[Array], streams: list[Array]) -> None:
        self._runner, self._windows = runner, windows
        self._versions = [streams] * 3

    def run(self, layers: tuple[Layer, Layer, Layer], index: int) -> None:
        self._versions = [
            [self._runner.after_layer(layer, stream, index) for stream in streams]
            for layer, streams in zip(layers, self._versions, strict=True)
        ]

    def divergences(self, norm: Array, heads: tuple[Linear, Linear, Linear]) -> Divergences:
        scores = Scores(), Scores()
        for window, *streams in zip(self._windows, *self._versions, strict=True):
            targets = window[0, 1:]
            for start in range(0, len(targets), _LOGITS_AT_ONCE):
                rows = slice(start, min(start + _LOGITS_AT_ONCE, len(targets)))
                expected, *found = (
                    linear(stream[0, rows], head, norm=self._runner.norm(norm), dtype=FLOAT32)
                    for stream, head in zip(streams, heads, strict=True)
                )
                for score, logits in zip(scores, found, strict=True):
                    score.add(logits, targets[rows], expected)
        nearest, calibrated = (score.evaluation() for score in scores)
        return Divergences(nearest.tokens, cast(float, nearest.kl), cast(float, calibrated.kl))
