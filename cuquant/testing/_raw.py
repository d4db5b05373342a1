"""CuPy's `RawKernel` and `RawModule`, for NumPy arrays and a CPU."""

import operator
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from ._emulator import faults, launch, program
from ._emulator.arguments import Arguments

_MOST = {"grid": (2**31 - 1, 65535, 65535), "block": (1024, 1024, 64)}
_MOST_THREADS, _USUAL_SHARED_BYTES = 1024, 48 * 1024

_remembered = lru_cache(256)(program.built)  # tests often make a kernel anew for each example


class RawModule:
    """CUDA source, which is built for the CPU when a kernel is first asked for. As `cupy.RawModule`.

    Parameters
    ----------
    code : str
    options : sequence of str
        NVRTC's. Macros and include paths count, and those that only tune the GPU's code have no effect.
    name_expressions : sequence of str, optional
        The kernels that are not ``extern "C"``, such as ``"scan<float, 256>"``.

    Examples
    --------
    >>> code = "template <int N> __global__ void fill(int* x) { x[threadIdx.x] = N; }"
    >>> module = cuquant.testing.RawModule(code=code, name_expressions=["fill<7>"])
    >>> module.get_function("fill<7>")((1,), (2,), (x := np.zeros(3, np.int32),))
    >>> x
    array([7, 7, 0], dtype=int32)
    """

    __module__ = "cuquant.testing"

    def __init__(
        self, *, code: str, options: Sequence[str] = (), name_expressions: Sequence[str] | None = None
    ) -> None:
        if not isinstance(code, str):
            raise TypeError(f"code must be a str, got {type(code).__name__}")
        self.code, self.options = code, _strings(options, "options")
        self.name_expressions = _strings(name_expressions or (), "name_expressions")
        self._built: program.Program | None = None

    def compile(self) -> None:
        """Build it now."""
        self._program()

    def get_function(self, name: str) -> "RawKernel":
        kernel = RawKernel(self.code, name, self.options)
        kernel._module = self
        kernel.compile()
        return kernel

    def _program(self) -> program.Program:
        if self._built is None:
            has_own_headers = any(option.startswith(("-I", "--include-path")) for option in self.options)
            build = program.built if has_own_headers else _remembered  # those may have changed
            self._built = build(self.code, self.options, self.name_expressions)
        return self._built


class RawKernel:
    """A kernel that runs on the CPU, with its accesses checked. As `cupy.RawKernel`, on NumPy arrays.

    Parameters
    ----------
    code : str
        CUDA source. It is built at the first call, and the build is kept on disk.
    name : str
        Of a kernel that is ``extern "C"``.
    options : sequence of str
        As in `RawModule`.

    Examples
    --------
    >>> code = 'extern "C" __global__ void twice(float* x) { x[threadIdx.x] *= 2; }'
    >>> cuquant.testing.RawKernel(code, "twice")((1,), (4,), (np.ones(3, np.float32),))
    Traceback (most recent call last):
    cuquant.testing.KernelFault: twice: a read outside the arrays (offset 12 in args[0], which has 12 bytes), in thread (3, 0, 0) of block (0, 0, 0)
      at line 1: extern "C" __global__ void twice(float* x) { x[threadIdx.x] *= 2; }
    """  # noqa: E501

    __module__ = "cuquant.testing"

    def __init__(self, code: str, name: str, options: Sequence[str] = ()) -> None:
        self._module = RawModule(code=code, options=options)
        self.code, self.name, self.options = code, name, self._module.options
        self.max_dynamic_shared_size_bytes = _USUAL_SHARED_BYTES

    def compile(self) -> None:
        """Build it now."""
        if self.name not in (names := self._module._program().kernels):
            raise ValueError(
                f"the source has no kernel {self.name!r}, only {list(names)}: "
                'a kernel must be extern "C", or among the name_expressions of a RawModule'
            )

    def __call__(
        self, grid: Sequence[int], block: Sequence[int], args: Sequence[Any], shared_mem: int = 0
    ) -> None:
        """Raises `KernelFault`, and then leaves the arrays as they were."""
        __tracebackhide__ = True
        sizes = _sizes(grid, "grid"), _sizes(block, "block")
        most = min(self.max_dynamic_shared_size_bytes, program.MOST_SHARED_BYTES)
        if not 0 <= operator.index(shared_mem) <= most:
            raise ValueError(
                f"shared_mem must be from 0 to max_dynamic_shared_size_bytes, {most}, got {shared_mem}"
            )
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple, got {type(args).__name__}")
        self.compile()
        built = self._module._program()
        arguments = Arguments(args, built.kernels[self.name].parameters)
        if fault := _run(
            built, self.name, arguments, launch.Launch(None, None, *sizes, shared_mem, cluster=1)
        ):
            place = arguments.place_of(fault.address or 0) if b"arrays" in fault.kind or fault.address else ""
            raise faults.located(faults.described(self.name, fault, place), fault, built, self.code)
        arguments.write_back()


def _run(built: program.Program, name: str, arguments: Arguments, grid: launch.Launch) -> launch.Fault | None:
    """In another thread, so that this one can take an interrupt."""
    # CuPy compiles with -ftz=true, which spares doubles. A CPU flushes both or neither.
    grid.flushes = not any(array.dtype in (np.float64, np.complex128) for array in arguments.arrays.values())
    variables, rights = built.shared_variables, np.array(built.rights)
    grid.variables, grid.variable_count = (launch.SharedVariable * len(variables))(*variables), len(variables)
    grid.dynamic_shared = built.dynamic_shared
    regions = arguments.region, launch.Region(built.base, len(rights), rights.ctypes.data)
    with ThreadPoolExecutor(1) as worker:
        try:
            running = worker.submit(
                launch.run, built.runtime, built.kernels[name], arguments.values, regions, grid
            )
            while wait([running], timeout=0.1).not_done:  # not every interrupt ends a wait
                pass
        finally:
            launch.stop(built.runtime, grid)
    return running.result()


def _strings(values: Sequence[str], name: str) -> tuple[str, ...]:
    if isinstance(values, str) or not all(isinstance(value, str) for value in values):
        raise TypeError(f"{name} must be a tuple of strings, got {values!r}")
    return tuple(values)


def _sizes(given: Sequence[int], name: str) -> tuple[int, ...]:
    if not isinstance(given, tuple | list) or not all(hasattr(size, "__index__") for size in given):
        raise TypeError(f"{name} must be a tuple of integers, got {given!r}")
    sizes, most = (*map(operator.index, given), 1, 1)[:3], _MOST[name]
    if not 1 <= len(given) <= 3 or not all(
        1 <= size <= limit for size, limit in zip(sizes, most, strict=True)
    ):
        raise ValueError(f"{name} must have one to three sizes, from 1 up to {most}, got {given}")
    if name == "block" and prod(sizes) > _MOST_THREADS:
        raise ValueError(f"a block has at most {_MOST_THREADS} threads, got {given}")
    return sizes
