"""CuPy's `RawKernel` and `RawModule`, for NumPy arrays and a CPU."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

from ._emulator import nvrtc, program
from ._emulator.arguments import Bytes
from ._emulator.library import MOST_SHARED_BYTES
from ._emulator.runs import Call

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
    backend : {"nvrtc", "nvcc"}
        With "nvrtc", NVRTC compiles the source too, if it is installed.
    translate_cucomplex, enable_cooperative_groups, jitify : bool
        As in CuPy. The first must be false, and a grid cannot be synchronized whatever the second is.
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
        self,
        code: str,
        *,
        options: Sequence[str] = (),
        backend: str = "nvrtc",
        translate_cucomplex: bool = False,
        enable_cooperative_groups: bool = False,
        name_expressions: Sequence[str] | None = None,
        jitify: bool | None = None,
    ) -> None:
        if not isinstance(code, str):
            raise TypeError(f"code must be a str, got {type(code).__name__}")
        if backend not in ("nvrtc", "nvcc"):
            raise ValueError(f'backend must be "nvrtc" or "nvcc", got {backend!r}')
        if translate_cucomplex:
            raise NotImplementedError(
                "the emulator lacks translate_cucomplex: include cupy/complex.cuh instead"
            )
        self.code, self.options = code, _strings(options, "options")
        self.backend, self.enable_cooperative_groups = backend, enable_cooperative_groups
        self._is_plain_nvrtc = backend == "nvrtc" and not jitify
        self.name_expressions = _strings(name_expressions or (), "name_expressions")
        self._built: program.Program | None = None

    def compile(self, log_stream: Any = None) -> None:
        """Build it now. Nothing is written to `log_stream`."""
        self._program()

    def get_function(self, name: str) -> "RawKernel":
        """A kernel that is ``extern "C"``, or one of the name expressions."""
        kernel = RawKernel(
            self.code,
            name,
            self.options,
            self.backend,
            enable_cooperative_groups=self.enable_cooperative_groups,
        )
        kernel._module = self
        kernel.compile()
        return kernel

    def get_global(self, name: str) -> Bytes:
        """The bytes of a ``__device__`` or ``__constant__`` variable, which the kernels share.

        Wrap them as CuPy's pointer is wrapped: ``np.ndarray(shape, dtype, module.get_global(name))``.
        """
        built = self._program()
        for variable in built.variables:
            if variable.name in (name, f"_ZL{len(name)}{name}"):  # as a static one is mangled
                return built.bytes_of(variable)
        raise ValueError(f"the source has no __device__ or __constant__ variable {name!r}")

    def _program(self) -> program.Program:
        if self._built is None:
            has_own_headers = any(option.startswith(("-I", "--include-path")) for option in self.options)
            build = program.built if has_own_headers else _remembered  # those may have changed
            self._built = build(self.code, self.options, self.name_expressions, self._is_plain_nvrtc)
            if not self._is_plain_nvrtc:
                nvrtc.say_unchecked("nvcc and Jitify have other rules")
        return self._built


class RawKernel:
    """A kernel that runs on the CPU, with its accesses checked. As `cupy.RawKernel`, on NumPy arrays.

    Parameters
    ----------
    code : str
        CUDA source. It is built at the first call, and the build is kept on disk.
    name : str
        Of a kernel that is ``extern "C"``.
    options, backend, translate_cucomplex, enable_cooperative_groups, jitify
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

    def __init__(
        self,
        code: str,
        name: str,
        options: Sequence[str] = (),
        backend: str = "nvrtc",
        translate_cucomplex: bool = False,
        *,
        enable_cooperative_groups: bool = False,
        jitify: bool | None = None,
    ) -> None:
        self._module = RawModule(
            code, options=options, backend=backend, translate_cucomplex=translate_cucomplex, jitify=jitify
        )
        self.backend, self.enable_cooperative_groups = backend, enable_cooperative_groups
        self.code, self.name, self.options = code, name, self._module.options
        self._reserved_shared_bytes: int | None = None

    @property
    def max_dynamic_shared_size_bytes(self) -> int:
        """Set it to launch with more than 48 KiB of shared memory, static and dynamic together."""
        return _USUAL_SHARED_BYTES if self._reserved_shared_bytes is None else self._reserved_shared_bytes

    @max_dynamic_shared_size_bytes.setter
    def max_dynamic_shared_size_bytes(self, size: int) -> None:
        if not 0 <= operator.index(size) <= MOST_SHARED_BYTES:
            raise ValueError(
                f"max_dynamic_shared_size_bytes must be from 0 to {MOST_SHARED_BYTES}, got {size}"
            )
        self._reserved_shared_bytes = operator.index(size)

    def compile(self, log_stream: Any = None) -> None:
        """Build it now. Nothing is written to `log_stream`."""
        if self.name not in (names := self._module._program().kernels):
            raise ValueError(
                f"the source has no kernel {self.name!r}, only {list(names)}: "
                'a kernel must be extern "C", or among the name_expressions of a RawModule'
            )

    def __call__(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        args: Sequence[Any],
        shared_mem: int = 0,
        stream: Any = None,
    ) -> None:
        """Run it to its end, whatever the `stream`. After a `KernelFault`, the arrays are as they were."""
        __tracebackhide__ = True
        sizes = _sizes(grid, "grid"), _sizes(block, "block")
        most = self.max_dynamic_shared_size_bytes
        if not 0 <= operator.index(shared_mem) <= most:
            raise ValueError(
                f"shared_mem must be from 0 to max_dynamic_shared_size_bytes, {most}, got {shared_mem}"
            )
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple, got {type(args).__name__}")
        self.compile()
        built = self._module._program()
        if prod(block) > (most_threads := built.most_threads.get(self.name, _MOST_THREADS)):
            raise ValueError(
                f"a GPU launches {self.name} with at most {most_threads} threads in a block, "
                f"for its __launch_bounds__ or its registers, got {block}"
            )
        Call(built, self.name, *sizes, shared_mem, self._static_shared_bytes(shared_mem)).run(args)

    def _static_shared_bytes(self, shared_mem: int) -> int:
        """The most that a GPU would leave for its variables."""
        if self._reserved_shared_bytes is None:
            return _USUAL_SHARED_BYTES - shared_mem
        return min(_USUAL_SHARED_BYTES, MOST_SHARED_BYTES - self._reserved_shared_bytes)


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
