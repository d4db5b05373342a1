"""The rule for writes.

A write leaves every array that shares its memory true, and reaches the array that it was sliced from.
Otherwise it is refused. Only arrays that still exist are protected.
"""

from typing import TypeVar
from weakref import ref

from .._backends.base import Addressable
from .._backends.regions import FROZEN, Regions, owner_of, refuse_frozen
from .._formats.dtypes import FLOAT16
from .._formats.rotations import Rotation
from .._spec import Array, DType
from .fields import WRITTEN, Fields, backend_of
from .memory import Memory, Overlap

Q = TypeVar("Q", bound=Fields)

_FLATTENED = Regions()


def is_mutable(q: Fields) -> bool:
    """Whether its arrays can be written. JAX's cannot, and its tree functions put anything in their place."""
    return hasattr(q.codes, "flags")


def memory_of(q: Fields) -> Memory:
    if q._memory is not None:
        return q._memory
    memory: Memory = vars(q).setdefault("_memory", Memory(q.codes))  # threads that race here get the same one
    memory.arrays.add(q)
    return memory


def as_view(view: Q, source: Fields, overlap: Overlap = Overlap.NOTHING) -> Q:
    """Record that `view` lies in the memory of `source`."""
    if is_mutable(source):
        view._memory, view._overlap = memory_of(source), max(source._overlap, overlap)
        view._memory.arrays.add(view)
    return view


def as_copy(copy: Q, source: Fields) -> Q:
    """Record that `copy` was sliced from `source`, but lies in memory of its own."""
    origin = memory_of(source)
    sources = *origin.live_sources, ref(origin.codes)
    copy._memory = Memory(copy.codes, sources)
    copy._memory.arrays.add(copy)
    return copy


def freeze(q: Fields) -> None:
    """Wait for whatever is writing the memory of `q`, and refuse all later writes to it."""
    if not is_mutable(q) or is_frozen(q):
        return
    backend_of(q).await_writes()
    memory = memory_of(q)
    FROZEN.add(memory, [array for each in memory.arrays for array in _written_arrays(each)])
    memory.is_frozen = True


def is_frozen(q: Fields) -> bool:
    """Whether it was frozen, and has not been given other arrays since."""
    if q._memory is None or not q._memory.is_frozen:
        return False
    return all(owner_of(array) in FROZEN.by_owner for array in _written_arrays(q))


def _written_arrays(q: Fields) -> list[Array]:
    return [array for name in WRITTEN if (array := getattr(q, name)) is not None]


def note_flattened(q: Fields) -> None:
    """JAX's tree functions are taking `q` apart, and may build another from views of its arrays."""
    if is_mutable(q):
        memory = memory_of(q)
        _FLATTENED.add(memory, [memory.codes])


def note_unflattened(q: Fields) -> None:
    """Record that `q` is a view, if JAX's tree functions built it in the memory of another."""
    if is_mutable(q) and isinstance(backend := backend_of(q), Addressable):
        memory = _FLATTENED.holder_of(backend, q.codes)
        if memory is not None:
            q._memory = memory
            memory.arrays.add(q)


def check_writable(q: Fields, name: str, *, keeps_tensor_scale: bool) -> None:
    """Refuse a write that is ruled out, would be lost, or would spoil values outside `q`."""
    if FROZEN.by_owner and is_mutable(q) and isinstance(backend := backend_of(q), Addressable):
        for array in _written_arrays(q):
            refuse_frozen(backend, name, array)
    if q._memory is None:
        return
    if q._memory.sources and q._memory.live_sources:
        raise ValueError(
            f"{name} is a copy, so a write would not reach the array that it was sliced or laid out from: "
            "write to that array with write_rows, or to a copy.deepcopy of this one"
        )
    if q._overlap is Overlap.BLOCKS or (q._overlap is Overlap.TENSOR_SCALE and not keeps_tensor_scale):
        raise ValueError(
            f"{name} shares scales or codes with the array that it was sliced from, which a write would "
            "spoil: write to that array with write_rows, or to a copy.deepcopy of this one"
        )


def check_same_meaning(
    out: Fields, *, axis: int, rotation: Rotation | None, masked_m: Array | None, odd: bool, dtype: DType
) -> None:
    """Refuse to change how the codes of `out` are read, while other arrays read them too."""
    if out._memory is None or len(out._memory.arrays) < 2:
        return
    changes = {
        "rotation": rotation != out.rotation,
        "axis": (axis - out.axis) % out.ndim != 0,
        "masked_m": not _is_same_array(out, masked_m, out.masked_m),
        "width": odd != out._odd,
        "dtype": out.dtype == FLOAT16 != dtype,  # the others would saturate when they are dequantized
    }
    for name, differs in changes.items():
        if differs:
            raise ValueError(
                f"out shares its memory with a slice, a transpose or its source, so its {name} cannot "
                f"change: give the call the {name} of out, or write to an array of its own"
            )


def _is_same_array(q: Fields, one: Array | None, other: Array | None) -> bool:
    """Whether two arrays beside `q` are views of the very same elements."""
    if one is other or one is None or other is None:
        return one is other
    backend = backend_of(q)
    if not isinstance(backend, Addressable) or type(one) is not type(other):
        return False
    return backend.address(one) == backend.address(other) and backend.spec(one) == backend.spec(other)
