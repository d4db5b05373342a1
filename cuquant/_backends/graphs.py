"""Gives each captured CUDA graph the memory that its launches use, for as long as the graph can run.

A graph holds addresses, and not arrays. So whatever is allocated for it comes from a pool of its own, which
may hand the memory of a dropped array to a later launch of that graph, and to nothing else.
"""

import ctypes
import gc
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import cupy
from cuda.bindings import driver as api

from .driver import checked

T = TypeVar("T")

# When a graph is gone, the driver calls a C function on a thread of its own, which must not wait for Python.
# Releasing one of Python's C locks is such a function, and the next collection finds that lock open.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_RELEASE = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, ctypes.c_void_p).value
_WITHOUT_WAITING, _OLDEST_GENERATION = 0, 2


class GraphMemory:
    """What one graph owns."""

    def __init__(self, graph: Any) -> None:
        self.device = cupy.cuda.runtime.getDevice()
        self.pool = cupy.cuda.MemoryPool(cupy.cuda.get_allocator())
        self.constants: list[object] = []
        self.lock = _new_lock()  # held until the graph and its copies have been destroyed, and have ended
        _acquire(self.lock, _WITHOUT_WAITING)
        flags = api.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        (owner,) = checked(api.cuUserObjectCreate(self.lock, api.CUhostFn(_RELEASE), 1, flags))
        checked(
            api.cuGraphRetainUserObject(
                graph, owner, 1, api.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
            )
        )

    def is_abandoned(self) -> bool:
        """Whether the graph is gone. Only one call says so, since it takes the lock again."""
        return bool(_acquire(self.lock, _WITHOUT_WAITING))

    def drain(self) -> bool:
        """Give back all that no array uses any more, and say whether that was everything.

        A pool of CuPy's that is dropped before it is empty never frees its blocks.
        """
        self.constants.clear()
        with cupy.cuda.Device(self.device):
            self.pool.free_all_blocks()
            return not self.pool.total_bytes()


# These are by the capture's id, which is never reused.
_memories: dict[int, GraphMemory] = {}
_draining: dict[int, GraphMemory] = {}  # their graphs are gone, but some of their results may live on


def capture(work: Callable[[], T]) -> tuple[Any, T]:
    """Capture `work` on the current stream, in a graph that also owns what CuPy's own functions allocate."""
    stream = cupy.cuda.get_current_stream()
    stream.begin_capture()
    try:
        with allocating_for(stream):
            result = work()
    finally:
        graph = stream.end_capture()
    return graph, result


def is_capturing(stream: Any) -> bool:
    return bool(stream.ptr and stream.is_capturing())  # the null stream cannot capture, and asking is slow


def allocating_for(stream: Any) -> AbstractContextManager[Any]:
    """Inside it, CuPy allocates from the pool of any graph that `stream` is capturing."""
    if not is_capturing(stream):
        return nullcontext()
    return cupy.cuda.using_allocator(memory_of(stream).pool.malloc)  # type: ignore[no-any-return]


def memory_of(stream: Any) -> GraphMemory:
    """The memory of the graph that `stream` is capturing."""
    _, capture_id, graph, *_ = checked(api.cuStreamGetCaptureInfo(api.CUstream(stream.ptr)))
    if int(capture_id) not in _memories:
        release()
        _memories[int(capture_id)] = GraphMemory(graph)
    return _memories[int(capture_id)]


def release() -> None:
    """Let go of the memory of the graphs that are gone."""
    for capture_id, memory in _memories.copy().items():
        if memory.is_abandoned():
            _draining[capture_id] = _memories.pop(capture_id)
            # Another thread may still be trying the lock, so it is freed only with `memory` itself.
            weakref.finalize(memory, _free_lock, memory.lock)
    for capture_id in _draining.copy():
        # It is taken out first, because another thread or a collection may get here meanwhile.
        taken = _draining.pop(capture_id, None)
        if taken and not taken.drain():
            _draining[capture_id] = taken


def _release_in_full_collections(phase: str, info: dict[str, int]) -> None:
    """CuPy asks for one when it runs out of memory."""
    if phase == "start" and info["generation"] == _OLDEST_GENERATION:
        release()


gc.callbacks.append(_release_in_full_collections)
