"""The values that a plan hands to a back end."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .._spec import DType, Shape, Spec
from .entry import Part, TensorMap, entry_point

WARP = 32  # threads
REGISTER_FILE = 64 * 1024  # the registers of a multiprocessor

# On a multiprocessor. With room left, the next kernel's CTAs start evenly beside them.
_PERSISTENT_THREADS = 768
_DRIVER_BYTES = 1024  # of shared memory, that each CTA costs beside its own


class Gpu(NamedTuple):
    arch: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared_bytes: int  # the most that a CTA may ask for
    cuda: int = 13000  # the older of the driver's version and NVRTC's
    largest_cluster: int = 8
    prefers_library: bool = False  # the back end has a `LibraryProduct` that far outruns our kernels

    @property
    def more_registers(self) -> int:
        """How many more than on Hopper a thread needs, if the same source is not to spill."""
        return 16 if self.arch >= 100 else 0

    def has_shared_memory_for(self, ctas: int, bytes_each: int) -> bool:
        """Whether so many CTAs fit on one multiprocessor together."""
        return ctas * (bytes_each + _DRIVER_BYTES) <= self.shared_bytes + _DRIVER_BYTES


class Kernel(NamedTuple):
    """All that is compiled."""

    file: str  # in kernels/, without ".cu"
    entry: str  # the code that follows it
    target: str  # "90", or "90a" with the instructions that only that architecture has

    @property
    def name(self) -> str:
        return self.file.rpartition("/")[2]


class Buffer(NamedTuple):
    slot: int  # counts the inputs, then the outputs, then the temporaries
    spec: Spec


class Launch(NamedTuple):
    """One with no CTAs is compiled and not run, so that an array with more rows compiles nothing."""

    kernel: Kernel
    ctas: int
    threads: int
    shared_bytes: int
    cluster: int  # CTAs. It is not compiled in
    reads: tuple[int, ...]  # slots
    writes: tuple[int, ...]
    scalars: bytes
    maps: tuple[TensorMap, ...]


class Matrix(NamedTuple):
    """Rows that are contiguous, and aligned to 16 bytes, from the start of a buffer on."""

    slot: int
    dtype: DType
    rows: int
    cols: int
    pitch: int  # from one row to the next, in elements


class LibraryProduct(NamedTuple):
    """``out = a @ b.T + bias`` by the platform's own library, with sums in float32.

    The operands have one 16-bit dtype, and `out` has that or float32. A bias is one row. With one, both it
    and `out` are float32.
    """

    a: Matrix
    b: Matrix
    bias: Matrix | None
    out: Matrix


class Plan:
    """A sequence of steps, and their temporaries: sizes of scratch, and tables of constants."""

    def __init__(self, gpu: Gpu, operands: int) -> None:
        self.gpu, self.operands = gpu, operands
        self.temporaries: list[int | bytes] = []
        self.steps: list[Launch | LibraryProduct] = []

    @property
    def launches(self) -> list[Launch]:
        """The steps that are kernels of ours."""
        return [step for step in self.steps if isinstance(step, Launch)]

    def scratch(self, shape: Shape, dtype: DType) -> Buffer:
        spec = Spec.dense(shape, dtype)
        self.temporaries.append(spec.size * dtype.itemsize)
        return Buffer(self.operands + len(self.temporaries) - 1, spec)

    def table(self, contents: bytes) -> int:
        self.temporaries.append(contents)
        return self.operands + len(self.temporaries) - 1

    def is_temporary(self, slot: int) -> bool:
        return slot >= self.operands

    def persistent_ctas(self, jobs: int, threads: int, min_ctas: int = 0) -> int:
        """How many CTAs loop over jobs of which a mask may leave only a few."""
        _check_ctas(jobs)
        each = max(_PERSISTENT_THREADS // threads, 1)
        return min(jobs, self.gpu.multiprocessors * min(each, min_ctas or each))

    def launch(
        self,
        file: str,
        config: Mapping[str, Any],
        arguments: Mapping[str, Any],
        *,
        ctas: int,
        threads: int,
        shared_bytes: int = 0,
        min_ctas: int = 0,
        cluster: int = 1,
        arch_specific: bool = False,
    ) -> None:
        """`config` and `arguments` are a `Part`'s. `min_ctas` must fit a multiprocessor's registers."""
        _check_ctas(ctas)
        assert ctas % cluster == 0
        whole = Part({**config, "THREADS": threads, "MIN_CTAS": min_ctas}, arguments)
        code, *parameters = entry_point(file.rpartition("/")[2], whole)
        kernel = Kernel(file, code, f"{self.gpu.arch}{'a' * arch_specific}")
        self.steps.append(Launch._make((kernel, ctas, threads, shared_bytes, cluster, *parameters)))

    def multiply(self, product: LibraryProduct) -> None:
        self.steps.append(product)


def _check_ctas(ctas: int) -> None:
    if ctas >= 2**31:
        raise ValueError(f"the array needs {ctas} thread blocks, and a launch has 2^31 - 1: split it")
