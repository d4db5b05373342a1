"""A search tries the scales that the rule gives when a block's extremes are multiplied by some factors."""

from typing import NamedTuple


class Factors(NamedTuple):
    """They are tried in this order, after 1, and are exact in float32."""

    first: float
    step: float
    number: int

    @property
    def values(self) -> list[float]:
        return [1.0, *(self.first + i * self.step for i in range(self.number))]


HALF_AND_DOUBLE = Factors(0.5, 1.5, 2)
