"""What lies between a layer's first product and its attention."""

from typing import Any, NamedTuple

from .. import _backends
from .._ops.layers.rotary import Destination, RotateHeads, is_written_directly
from .._spec import Array
from . import sharing
from .caches import write_rows
from .fields import Fields
from .layers import RmsNorm


class Rotary(NamedTuple):
    frequencies: Array  # float32, in radians a position, for each pair of a head's values
    factor: float = 1.0  # of the cosines and sines


def rotate_and_cache(
    qkv: Array,
    k_cache: Any,
    v_cache: Any,
    lengths: Array,
    rotary: Rotary,
    *,
    q_norm: RmsNorm | None = None,
    k_norm: RmsNorm | None = None,
) -> tuple[Array, Any, Any]:
    """Split `qkv` into heads, normalize and turn those of q and k, and write k and v to their caches.

    `qkv` is ``(batch, T, (heads + 2 * kv_heads) * width)``, and a cache is ``(batch, S, kv_heads, width)``.
    Token ``t`` stands at position ``lengths[b] - T + t``, and is not written unless that is one of the ``S``.
    Value ``i`` of a head turns together with value ``i + width // 2``. Nothing that is queued may still
    write the frequencies or the norms' weights.

    Return q, of ``(batch, T, heads, width)``, and the caches. They are written in place, but in JAX are new.
    """
    shape = k_cache.shape
    if len(shape) != 4 or v_cache.shape != shape or not shape[2]:
        raise ValueError(
            f"the caches must both be (batch, S, kv_heads, width), got {shape} and {v_cache.shape}"
        )
    if shape[::3] != (len(qkv), 2 * rotary.frequencies.size):
        raise ValueError(
            f"the caches must have the batch of qkv and two values a frequency, got shape {shape}"
        )
    inputs = {"qkv": qkv, "lengths": lengths, "frequencies": rotary.frequencies}
    inputs |= {name: norm.weight for name, norm in (("q_norm", q_norm), ("k_norm", k_norm)) if norm}
    keys, values = _destination("k_cache", k_cache, inputs), _destination("v_cache", v_cache, inputs)
    q_eps, k_eps = (float(norm.eps) if norm else None for norm in (q_norm, k_norm))
    operation = RotateHeads(shape[2], shape[1], keys, values, float(rotary.factor), q_eps, k_eps)

    q, *results = _backends.run(operation, inputs)
    of_keys = 2 if keys.scheme else 1
    return q, _written(k_cache, keys, results), _written(v_cache, values, results[of_keys:])


def _destination(name: str, cache: Any, inputs: dict[str, Array]) -> Destination:
    """Choose how a cache is written, and add the inputs that this takes."""
    if not isinstance(cache, Fields):
        inputs[name] = cache
        return Destination(name, is_cache=True)
    sharing.check_writable(cache, name, keeps_tensor_scale=True)
    is_ordinary = cache.axis % cache.ndim == 3 and cache.layout == "row" and cache.masked_m is None
    if not is_ordinary or cache.rotation or not is_written_directly(cache.scheme, cache.shape[3]):
        return Destination(name, is_cache=False)
    destination = Destination(name, is_cache=True, scheme=cache.scheme)
    inputs |= {name: cache.codes, destination.scales: cache.scales}
    return destination


def _written(cache: Any, destination: Destination, results: list[Array]) -> Any:
    """The cache after the operation, whose results from this destination's on are given."""
    if not destination.is_cache:
        (batch, slots, *head), rows = cache.shape, results[-1]
        flat = cache.reshape(batch * slots, *head)
        new = write_rows(flat, rows, results[0].reshape(len(rows), *head))
        return cache if new is flat else new.reshape(*cache.shape)
    if not destination.scheme:
        return results[0]
    if results[0] is cache.codes:
        return cache
    new = cache._twin()
    new.codes, new.scales = results[:2]
    return new
