"""Runs plans. A subclass supplies memory and launches, and knows nothing of quantization."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

from .._launch import Gpu, Launch, LibraryProduct, Plan
from .._ops import Operation, planned
from .._spec import VECTOR_BYTES, Array, Arrays, OverlapCheck, Spec
from .base import Addressable, checked

Memory: TypeAlias = tuple[object, int]  # its owner, and its address
Temporary: TypeAlias = Callable[[Any], Memory]  # takes the stream
Launcher: TypeAlias = Callable[[list[int], Any], None]  # takes the address of every slot, and the stream


class _Program(NamedTuple):
    """All of a call that is the same for arrays of the same layout."""

    # Each result has an allocator, unless the caller gave the array.
    results: list[tuple[str, Callable[[], Array] | None]]
    check_overlap: OverlapCheck | None
    temporaries: list[Temporary]
    launchers: list[Launcher]


class Device(Addressable):
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._program = lru_cache(maxsize=4096)(self._prepare)
        self._rehearsals: dict[int, Callable[..., _Program]] = {}  # what replaces `_program`, by thread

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

    @abstractmethod
    def multiplier(self, product: LibraryProduct) -> Launcher:
        """A function that hands this product to the platform's library."""

    def run_on(self, stream: Any, operation: Operation, inputs: Arrays, outs: Arrays) -> Sequence[Array]:
        given, addresses, layouts = {**inputs, **outs} if outs else inputs, [], []
        for name, array in given.items():
            address = self.address(array)
            addresses.append(address)
            layouts.append((name, array.shape, array.strides, array.dtype, address % VECTOR_BYTES))
        program = (
            self._rehearsals.get(threading.get_ident(), self._program) if self._rehearsals else self._program
        )
        sources, check_overlap, temporaries, launchers = program(operation, len(inputs), *layouts)
        if check_overlap:
            check_overlap(addresses)
        results = []
        for name, allocate in sources:
            results.append(allocate() if allocate else given[name])
            if allocate:
                addresses.append(self.address(results[-1]))
        owners = []  # keep the scratch until every kernel is launched
        for temporary in temporaries:
            owner, address = temporary(stream)
            owners.append(owner)
            addresses.append(address)
        for launch in launchers:
            launch(addresses, stream)
        return results

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Inside it, this thread's calls allocate their results and launch nothing.

        At its end all their kernels are compiled together, which takes as long as the slowest of them.
        """
        launches: list[Launch] = []

        @cache
        def rehearsed(*call: Any) -> _Program:
            program, plan = self._planned(*call)
            launches.extend(plan.launches)
            return program

        self._rehearsals[threading.get_ident()] = rehearsed
        try:
            yield
        finally:
            del self._rehearsals[threading.get_ident()]
        self.launchers(launches)

    def _prepare(self, *call: Any) -> _Program:
        """Plan and compile a call."""
        program, plan = self._planned(*call)
        of_kernels = dict(zip(plan.launches, self.launchers(plan.launches), strict=True))
        steps = [step for step in plan.steps if isinstance(step, LibraryProduct) or step.ctas]
        return program._replace(
            temporaries=[self._temporary(each, len(plan.temporaries) == 1) for each in plan.temporaries],
            launchers=[of_kernels[s] if isinstance(s, Launch) else self.multiplier(s) for s in steps],
        )

    def _planned(self, operation: Operation, count: int, *layouts: Any) -> tuple[_Program, Plan]:
        """Check and plan a call, whose first `count` layouts are of inputs and the rest of outs.

        The program only allocates the results.
        """
        specs = [(name, Spec(*layout)) for name, *layout in layouts]
        for _, spec in specs:
            if not spec.dtype.isnative:
                raise TypeError(f"an array on a GPU must be in native byte order, got dtype {spec.dtype}")
        given = dict(specs)
        results, check_overlap = checked(operation, dict(specs[:count]), dict(specs[count:]))
        new = {name: spec for name, spec in results.items() if name not in given}
        program = _Program(
            results=[(name, self.allocator(new[name]) if name in new else None) for name in results],
            check_overlap=check_overlap if check_overlap.pairs else None,
            temporaries=[],
            launchers=[],
        )
        return program, planned(operation, self.gpu, given | new)

    def _temporary(self, temporary: int | bytes, alone: bool) -> Temporary:
        if isinstance(temporary, bytes):
            return self.table(temporary)
        return partial(self.scratch, temporary, alone) if temporary else lambda _: (None, 0)
