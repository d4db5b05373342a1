"""Keeps the memory that a captured graph uses, for as long as the graph can run."""

import ctypes
import sys
from ctypes import byref, c_int64, c_uint64, c_void_p
from typing import Any

from .driver import CUDA, check

_NO_DESTRUCTOR_SYNC = _MOVE = 1
# The driver calls a destructor on a thread of its own, which must not enter Python. C's time() marks a flag.
_MARK = ctypes.CDLL("msvcrt")._time64 if sys.platform == "win32" else ctypes.CDLL(None).time

_kept: dict[int, tuple[c_int64, list[object]]] = {}  # by the capture's id, which is never reused
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_kept))  # a graph may outlive this module, and marks its flag


def is_capturing(stream: Any) -> bool:
    return bool(stream.ptr and stream.is_capturing())  # the null stream cannot capture, and asking is slow


def keep(stream: Any, memory: object) -> None:
    """Until the graph that `stream` captures has been destroyed, with its copies, and has ended."""
    status, capture, graph, owner, gone = ctypes.c_int(), c_uint64(), c_void_p(), c_void_p(), c_int64()
    answers = byref(status), byref(capture), byref(graph)
    check(CUDA.cuStreamGetCaptureInfo_v2(c_void_p(stream.ptr), *answers, None, None))
    flag, memories = _kept.setdefault(capture.value, (gone, []))
    memories.append(memory)
    if flag is gone:  # the capture's first call
        release()
        check(CUDA.cuUserObjectCreate(byref(owner), byref(gone), _MARK, 1, _NO_DESTRUCTOR_SYNC))
        check(CUDA.cuGraphRetainUserObject(graph, owner, 1, _MOVE))


def release() -> None:
    for key, (gone, _) in _kept.copy().items():
        if gone.value:
            _kept.pop(key, None)
