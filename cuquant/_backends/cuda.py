"""CuPy arrays, through the kernels: on their own device, on the current stream, with no synchronisation."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any

import cupy
import numpy as np

from .._launch import Gpu, Kernel, Launch, LibraryProduct
from .._launch.source import source
from .._ops import COPY, Operation
from .._spec import Array, Arrays, DType, Spec
from . import cublas, driver, float8, graphs, nvrtc
from .device import Device, Launcher, Memory, Temporary
from .hardware import describe

_current_device, _current_stream = cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream
_SPARE_BYTES = 4096
_PER_THREAD = 2  # the handle of each thread's own default stream


class Cuda(Device):
    xp = cupy

    def __init__(self, device: int, gpu: Gpu | None = None) -> None:
        gpu = gpu or describe(device)
        super().__init__(gpu._replace(prefers_library=gpu.prefers_library and cublas.is_usable()))
        self.device = device
        # Graphs can hold overlapping launches from CUDA 12.3 on.
        self._overlap = self.gpu.arch >= 90 and cupy.cuda.runtime.driverGetVersion() >= 12030
        self._functions: dict[Kernel, Any] = {}
        self._allowed_shared_bytes: dict[Kernel, int] = {}  # the most that any launch of each has needed
        self._compiling = threading.Lock()
        self._tables = lru_cache(maxsize=4096)(lambda contents, *stream: _upload(contents))
        self._spare = threading.local()

    def __str__(self) -> str:
        return f"CuPy on GPU {self.device}"

    address = staticmethod(attrgetter("data.ptr"))  # type: ignore[assignment]

    def run(self, operation: Operation, inputs: Arrays, outs: Arrays) -> Sequence[Array]:
        stream = _current_stream(self.device)
        if _current_device() == self.device and not graphs.is_capturing(stream):
            return self.run_on(stream, operation, inputs, outs)
        with self.current():
            return self.run_on(stream, operation, inputs, outs)

    def allocator(self, spec: Spec) -> Callable[[], Array]:
        shape, strides, dtype, *_ = spec
        stored = np.dtype(np.uint8) if float8.is_float8(dtype) else dtype
        steps = strides if spec.size and spec != Spec.dense(shape, dtype) else None
        # CuPy is a tenth quicker when it is given the memory.
        ndarray, alloc, size = cupy.ndarray, cupy.cuda.alloc, spec.padded.extent[1]
        if stored == dtype:
            return lambda: ndarray(shape, dtype, alloc(size), steps)
        return lambda: ndarray(shape, stored, alloc(size), steps).view(dtype, float8.Float8Array)

    def scratch(self, size: int, alone: bool, stream: Any) -> Memory:
        if not alone or size > _SPARE_BYTES or graphs.is_capturing(stream):
            memory = cupy.cuda.alloc(size)
        else:  # one thread's calls on one stream take turns, so they can share a little, and skip the pool
            if getattr(self._spare, "stream", None) is not stream:
                self._spare.stream, self._spare.memory = stream, cupy.cuda.alloc(_SPARE_BYTES)
            memory = self._spare.memory
        return memory, memory.ptr

    def table(self, contents: bytes) -> Temporary:
        """Upload a copy for each stream. If one is dropped, only later work on that stream reuses it."""
        with self._uploads:  # a capture cannot upload, so it gets one that is made now
            for_graphs = _upload(contents)
        self._uploads.synchronize()

        def memory(stream: Any) -> Memory:
            if graphs.is_capturing(stream):
                graphs.memory_of(stream).constants.append(for_graphs)
                return for_graphs
            return self._tables(contents, stream.ptr, stream.ptr == _PER_THREAD and threading.get_ident())

        return memory

    @cached_property
    def _uploads(self) -> Any:
        return cupy.cuda.Stream(non_blocking=True)

    def launchers(self, launches: Sequence[Launch]) -> list[Launcher]:
        with self._compiling:
            if new := {each.kernel for each in launches} - self._functions.keys():
                cupy.cuda.nvrtc.getVersion()  # loads it, which threads must not race to do
                self._functions.update(zip(new, nvrtc.side_by_side(self._load, new), strict=True))
            for each in launches:
                if each.shared_bytes > self._allowed_shared_bytes.get(each.kernel, 0):
                    driver.allow_shared_bytes(
                        self._functions[each.kernel].ptr, each.shared_bytes, self.device
                    )
                    self._allowed_shared_bytes[each.kernel] = each.shared_bytes
        return [
            driver.launcher(self._functions[each.kernel].ptr, each, self.device, self._overlap)
            for each in launches
        ]

    def multiplier(self, product: LibraryProduct) -> Launcher:
        return cublas.Multiplier(product, self.device)

    def _load(self, kernel: Kernel) -> Any:
        cupy.cuda.runtime.setDevice(self.device)
        return self.compile(source(kernel), kernel)

    def compile(self, code: str, kernel: Kernel) -> Any:
        return nvrtc.loaded(code, kernel.name, kernel.target)

    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]:
        if not array.flags.c_contiguous:
            (array,) = self.run(COPY, {"x": array}, {})
        host: np.ndarray[Any, Any] = float8.untyped(array).get().view(array.dtype)
        return host

    def from_numpy(self, array: np.ndarray[Any, Any], spec: Spec) -> Array:
        with self.current():
            return self.relaid(float8.upload(array), spec)

    def relaid(self, array: Array, spec: Spec) -> Array:
        """A copy that is laid out as `spec` says. This device must be the current one."""
        result = self.allocator(spec)()
        if spec.size and spec.spare_rows:
            result.data.memset_async(0, spec.padded.extent[1])
        return self.run(COPY, {"x": array}, {"out": result})[0]

    def assign(self, out: Array, values: np.ndarray[Any, Any]) -> None:
        with cupy.cuda.Device(self.device):
            self.run(COPY, {"x": float8.upload(values)}, {"out": out})

    def typed(self, array: Array, dtype: DType) -> Array:
        return float8.typed(array, dtype)

    def await_writes(self) -> None:
        if graphs.is_capturing(_current_stream(self.device)):
            raise RuntimeError("freeze waits for the GPU, so call it before a graph's capture begins")
        cupy.cuda.Device(self.device).synchronize()

    @contextmanager
    def current(self) -> Iterator[None]:
        with cupy.cuda.Device(self.device), graphs.allocating_for(_current_stream(self.device)):
            yield


def _upload(table: bytes) -> Memory:
    array = cupy.asarray(np.frombuffer(table, np.uint8))
    return array, array.data.ptr
