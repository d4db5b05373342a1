"""What a scheme costs an array, or a product of two, where time is of no interest."""

import numpy as np

from .._api.quantize import dequantize, quantize
from .._formats.rotations import Rotation
from .._formats.schemes import Scheme
from .cost import Cost, is_tiny, sum_of_squared_errors
from .subject import Subject
from .sums import product, squared_distance


def round_trip(x: Subject, scheme: str | Scheme, rotation: Rotation | None, search: bool) -> Cost:
    q = quantize(x.array, scheme, rotation=rotation, search=search)
    return Cost.of([x.array], [q], x.signal, sum_of_squared_errors(x.array, q, x.signal))


class Product:
    """``x @ weight``, whose exact value all schemes share."""

    def __init__(self, x: Subject, weight: Subject) -> None:
        self.x, self.weight = x.array, weight.array
        self.tiny = is_tiny(x.signal, x.array) or is_tiny(weight.signal, weight.array)
        self.exact = product(self.x, self.weight, self.tiny)
        self.signal = squared_distance(self.exact, None, tiny=False)

    def cost(self, scheme: str | Scheme, rotation: Rotation | None, search: bool) -> Cost:
        sides = (
            quantize(self.x, scheme, rotation=rotation, search=search),
            quantize(self.weight, scheme, axis=0, rotation=rotation, search=search),
        )
        x, weight = (dequantize(q, np.float32, unrotate=False) for q in sides)  # the rotations cancel
        noise = squared_distance(self.exact, product(x, weight, self.tiny), tiny=False)
        return Cost.of([self.x, self.weight], sides, self.signal, noise)
