"""The figures of `compare`, for an array or for each layer of a tree."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from .. import _backends
from .._api.axes import moved_last
from .._backends.base import Addressable
from .._backends.foreign import takes_foreign
from .._formats.dtypes import float_dtype
from .._formats.rotations import Rotation, resolved
from .._formats.schemes import SCHEMES, Scheme, as_scheme, element_of
from .._ops import COPY
from .._spec import Array
from .by_layer import LayerComparison, LayerRecord
from .comparison import Comparison, Record
from .subject import Subject, Unfit, usual_rotation
from .trees import layers_in
from .trials import Product, round_trip

_SCHEMES_FOR_LAYERS = "fp8_block", "nvfp4", "int4"


class Trials(NamedTuple):
    """What `compare` was asked to try. None stands for a default."""

    schemes: list[str | Scheme] | None
    rotations: list[Rotation | None] | None
    search: bool
    axis: int

    @classmethod
    def checked(cls, schemes: Any, rotations: Any, search: bool, axis: int) -> "Trials":
        schemes = None if schemes is None else _listed(schemes, "schemes")
        for scheme in schemes or ():
            as_scheme(scheme)
        if not isinstance(search, bool):
            raise TypeError(f"search must be True or False, got {search!r}")
        return cls(schemes, None if rotations is None else _listed(rotations, "rotations"), search, axis)


@takes_foreign
def compare_array(x: Array, weight: Array | None, trials: Trials) -> Comparison:
    x, _ = moved_last(x, trials.axis, "x")
    _check_weight(x, weight)
    width, rotations = x.shape[-1], trials.rotations
    for rotation in rotations or ():
        if rotation is not None:
            resolved(rotation, width)

    subjects = [_subject(array, name) for name, array in (("x", x), ("weight", weight)) if array is not None]
    if rotations is None:
        usual = usual_rotation(width, max(subject.signal for subject in subjects))
        rotations = [None] if usual.block == 1 else [None, usual]
    cost_of = partial(round_trip, subjects[0]) if weight is None else Product(*subjects).cost

    def record(scheme: str | Scheme, rotation: Rotation | None) -> Record:
        cost = cost_of(scheme, rotation, trials.search and element_of(as_scheme(scheme)).search is not None)
        return Record(scheme, rotation, cost.bits_per_value, cost.relative_error, cost.snr_db)

    return Comparison(
        record(scheme, rotation) for scheme in trials.schemes or SCHEMES for rotation in rotations
    )


def compare_layers(tree: Any, trials: Trials) -> LayerComparison:
    trials = trials._replace(
        schemes=trials.schemes or [*_SCHEMES_FOR_LAYERS], rotations=trials.rotations or [None]
    )
    records: list[LayerRecord] = []
    for name, layer in layers_in(tree):
        try:
            records += (LayerRecord(name, *record) for record in compare_array(layer, None, trials))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    if not records:
        raise TypeError(
            "x must be an array, or hold float arrays of two axes or more, "
            f"got a {type(tree).__name__} with none"
        )
    return LayerComparison(records)


def _check_weight(x: Array, weight: Array | None) -> None:
    backend = _backends.backend_of(x, "x")
    if weight is None:
        return
    if (other := _backends.backend_of(weight, "weight")) is not backend:
        raise ValueError(f"weight must be where x is, in {backend}, got an array in {other}")
    if weight.shape[:-1] != x.shape[-1:]:
        raise ValueError(
            f"weight must have shape ({x.shape[-1]}, out) for x of shape {x.shape}, got {weight.shape}"
        )


def _listed(choices: Any, name: str) -> list[Any]:
    listed = list(choices) if isinstance(choices, Iterable) and not isinstance(choices, str) else [choices]
    if not listed:
        raise ValueError(f"{name} must not be empty")
    return listed


def _subject(array: Array, name: str) -> Subject:
    float_dtype(array.dtype, name)
    if not array.size:
        raise ValueError(f"{name} must not be empty, got shape {array.shape}")
    if isinstance(_backends.backend_of(array, name), Addressable):
        (array,) = _backends.run(COPY, {"x": array})  # plain and dense, so that no sum copies it again
    try:
        return Subject.of(array)
    except Unfit as reason:
        raise ValueError(f"{name} cannot be measured: it has values that are {reason}") from None
