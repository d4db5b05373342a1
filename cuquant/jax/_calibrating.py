"""Runs a function to collect the inputs of each of its weights' matrices, and calibrates those to them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from .._api.joins import stack
from .._api.quantize import quantize
from .._api.quantized import Quantized
from .._backends.xla.sharding import replicated
from .._calibration.api import calibrate
from .._formats.schemes import Scheme, element_of
from .._spec import Array, Shape
from ._interpreter import Interpreter
from ._storing import Storage, rounded
from ._uses import Use
from ._views import View

Samples: TypeAlias = dict[Shape, list[Array]]  # rows on the host, by their matrix's place in the stack


def collect_inputs(
    function: Callable[[list[Array]], Any], arrays: list[Array], storages: Mapping[int, Storage]
) -> dict[int, Samples]:
    """`storages` and the result are by the weights' places among `arrays`."""
    samples: dict[int, Samples] = {leaf: defaultdict(list) for leaf in storages}

    def record(use: Use, is_linear: bool) -> None:
        if use.fits_source():
            view = use.weight
            keep = partial(_keep, samples[view.leaf], view.source.shape[:-2])
            rows = use._replace(x=replicated(use.x)).rows_of_x()
            jax.debug.callback(keep, view.stack_indices(), rows, use.group_sizes)

    def view_of(leaf: int, weight: Array) -> View:
        storage = storages[leaf]
        return View.of(storage.fold(weight), leaf).unfolded(storage.folding, storage.shape)

    @jax.jit
    def run(arrays: list[Array]) -> None:
        views = [view_of(leaf, array) if leaf in storages else array for leaf, array in enumerate(arrays)]
        Interpreter(record).call(function, views)

    run(arrays)
    jax.effects_barrier()
    return samples


def _keep(
    samples: Samples, shape: Shape, indices: Mapping[int, Array], rows: Array, sizes: Array | None
) -> None:
    """Give each matrix of a stack of this shape the rows that it meets."""
    rows = np.array(rows)
    left = [size for axis, size in enumerate(shape) if axis not in indices]
    if sizes is not None:
        ends = np.cumsum(np.maximum(sizes, 0))
        each = np.split(rows, ends)[:-1]
    elif left:
        rows = np.broadcast_to(rows, (*left, *rows.shape[-2:]))
        each = [rows[place] for place in np.ndindex(*left)]
    else:
        each = [rows]
    ranges = [[int(indices[axis])] if axis in indices else range(size) for axis, size in enumerate(shape)]
    for place, own in zip(product(*ranges), each, strict=True):
        if own.size:
            samples[place].append(own.reshape(-1, own.shape[-1]))


def calibrated(storage: Storage, scheme: Scheme, weight: Array, samples: Samples) -> Quantized:
    """As `rounded`, and sharded alike. A matrix that met no inputs, as an expert may, gets a search."""
    like, matrices = rounded(storage, scheme, weight), storage.folding.fold(np.asarray(weight))

    def stacked(place: Shape) -> Quantized:
        if len(place) < matrices.ndim - 2:
            return stack(stacked((*place, index)) for index in range(matrices.shape[len(place)]))
        matrix = jnp.asarray(matrices[place])
        if place not in samples:
            return quantize(matrix, scheme, search=element_of(scheme).search is not None)
        return calibrate(matrix, scheme, jnp.asarray(np.concatenate(samples[place])))

    with jax.set_mesh(None):  # each matrix is calibrated on one device
        result = stacked(())
    placed: Quantized = jax.tree.map(_placed_like, result, like)
    return placed


def _placed_like(new: Array, old: Array) -> Array:
    return jax.device_put(new, old.sharding) if old.committed else new
