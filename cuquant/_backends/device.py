"""Runs plans. A subclass supplies memory and launches, and knows nothing of quantization."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import call
from typing import Any, NamedTuple, TypeAlias

from .._launch import Gpu, Launch
from .._ops import Operation, planned
from .._spec import VECTOR_BYTES, Array, Arrays, OverlapCheck, Spec
from .base import Addressable, checked, updated_by

Memory: TypeAlias = tuple[object, int]  # its owner, and its address
Temporary: TypeAlias = Callable[[Any], Memory]  # takes the stream
Launcher: TypeAlias = Callable[[list[int], Any], None]  # takes the address of every slot, and the stream


class _Program(NamedTuple):
    """All of a call that is the same for arrays of the same layout."""

    allocators: list[Callable[[], Array]]
    check_overlap: OverlapCheck
    updated: list[str]
    temporaries: list[Temporary]
    launchers: list[Launcher]


class Device(Addressable):
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._program = lru_cache(maxsize=4096)(self._prepare)

    @abstractmethod
    def allocator(self, spec: Spec) -> Callable[[], Array]:
        """A function that makes such an array, aligned and uninitialized."""

    @abstractmethod
    def scratch(self, size: int, alone: bool, stream: Any) -> Memory:
        """Aligned memory for the launches that follow. If it is `alone`, the call asks for no other."""

    @abstractmethod
    def table(self, contents: bytes) -> Temporary:
        """A function that gives these constants to the launches that follow. They outlive those launches."""

    @abstractmethod
    def launchers(self, launches: Sequence[Launch]) -> list[Launcher]:
        """Compile their kernels, unless that has been done."""

    def run_on(self, stream: Any, operation: Operation, inputs: Arrays, outs: Arrays) -> Sequence[Array]:
        addresses, layouts = [], []
        for name, array in ({**inputs, **outs} if outs else inputs).items():
            addresses.append(address := self.address(array))
            layouts.append((name, array.shape, array.strides, array.dtype, address % VECTOR_BYTES))
        program = self._program(operation, len(inputs), *layouts)
        allocators, check_overlap, updated, temporaries, launchers = program
        if outs or updated:
            check_overlap(addresses)
            results = [*outs.values()] or [inputs[name] for name in updated]
        else:
            results = list(map(call, allocators))
            addresses += map(self.address, results)
        owners = []  # keep the scratch until every kernel is launched
        for temporary in temporaries:
            owner, address = temporary(stream)
            owners.append(owner)
            addresses.append(address)
        for launch in launchers:
            launch(addresses, stream)
        return results

    def _prepare(self, operation: Operation, count: int, *layouts: Any) -> _Program:
        """`count` inputs come before any outputs."""
        specs = [(name, Spec(*layout)) for name, *layout in layouts]
        if swapped := [spec.dtype for _, spec in specs if not spec.dtype.isnative]:
            raise TypeError(f"an array on a GPU must be in native byte order, got dtype {swapped[0]}")
        inputs, outs = dict(specs[:count]), dict(specs[count:])
        results, check_overlap = checked(operation, inputs, outs)
        plan = planned(operation, self.gpu, {**inputs, **(outs or results)})
        launchers = [
            run
            for run, launch in zip(self.launchers(plan.launches), plan.launches, strict=True)
            if launch.ctas
        ]
        temporaries = [self._temporary(each, len(plan.temporaries) == 1) for each in plan.temporaries]
        allocators = [self.allocator(spec) for spec in results.values()]
        return _Program(allocators, check_overlap, updated_by(inputs, results), temporaries, launchers)

    def _temporary(self, temporary: int | bytes, alone: bool) -> Temporary:
        if isinstance(temporary, bytes):
            return self.table(temporary)
        return partial(self.scratch, temporary, alone) if temporary else lambda _: (None, 0)
