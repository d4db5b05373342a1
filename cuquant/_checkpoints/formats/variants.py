"""Which of a format's variants a weight is in.

A config assigns variants by regular expressions and class names. Those can take for ever to match, and speak
of modules as one loader names them. So the tensors decide: a variant is the weight's if they all fit it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..._formats.schemes import Block
from ..._spec import Shape
from ..errors import ModelError
from .base import Parts, Variant, Weight


class _Fit(NamedTuple):
    weight: Weight
    block: Block
    taken: set[str]

    @property
    def geometry(self) -> tuple[Shape, Shape]:
        """The weight's shape and a block's. Blocks that reach beyond the weight are all alike."""
        lengths, sides = self.weight.shape[-2:], self.block or (None, None)
        block = tuple(min(side or length, length) for side, length in zip(sides, lengths, strict=True))
        return self.weight.shape, block


def fitting_weight(variants: Sequence[Variant], name: str, parts: Parts) -> Weight:
    """Read a weight in the variant that explains most of its tensors, or the first of several that do."""
    fits: list[_Fit] = []
    failures: list[tuple[int, ModelError]] = []
    for variant in variants:
        trial = Parts(parts.model, parts.codes)
        try:
            fits.append(_Fit(variant.weight(name, trial), variant.block, trial.taken))
        except ModelError as error:
            failures.append((len(trial.taken), error))
    if not variants:
        raise parts.refuse("holds codes, but the config quantizes no weights")
    if not fits:
        _, nearest_miss = max(failures, key=lambda failure: failure[0])
        raise nearest_miss

    best = max(fits, key=lambda fit: len(fit.taken))
    for fit in fits:
        if fit.geometry != best.geometry:
            raise parts.refuse(f"fits two of the config's schemes, in blocks of {best.block} and {fit.block}")
    parts.taken |= best.taken
    return best.weight
