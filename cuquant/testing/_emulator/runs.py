"""Runs a user's kernel: once, or again with other garbage if it read a value that nothing set."""

import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from . import faults, frames, launch
from .arguments import Arguments, Bytes
from .program import Program

# As floats and as integers, the first garbage is very negative. So these are very positive, and zero.
_OTHER_GARBAGE = 0x7B, 0x00
_ONE_CALL = launch.lock()  # since a call saves and restores its module's variables


@dataclass(frozen=True)
class Call:
    program: Program
    name: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    dynamic_shared_bytes: int
    static_shared_bytes: int  # the most that are left

    def run(self, args: Sequence[Any]) -> None:
        """Raises `KernelFault`, and then leaves the arrays and the module's variables as they were."""
        __tracebackhide__ = True
        arguments = Arguments(args, self.program.kernels[self.name].parameters)
        variables = self.program.writable_variables
        with _ONE_CALL:
            before = [variable.copy() for variable in variables]
            try:
                if garbage_read := self._run_once(arguments, frames.GARBAGE):
                    self._check_independence(arguments, before, garbage_read)
            except BaseException:
                _assign(variables, before)
                raise
        arguments.write_back()

    def _check_independence(
        self, arguments: Arguments, before: list[Bytes], garbage_read: launch.Fault
    ) -> None:
        """Garbage that is only copied into a struct is let be, since it may be the struct's padding."""
        __tracebackhide__ = True
        variables = self.program.writable_variables
        results = [*arguments.copies.values(), *variables]
        may_be_padded = [*map(arguments.may_be_padded, arguments.copies), *(True for _ in variables)]
        first = [result.copy() for result in results]
        for garbage in _OTHER_GARBAGE:
            arguments.load()
            _assign(variables, before)
            self._run_once(arguments, garbage)
            for old, new, padded in zip(first, results, may_be_padded, strict=True):
                is_padding = padded & (old == frames.GARBAGE) & (new == garbage)
                if ((old != new) & ~is_padding).any():
                    raise self._error(garbage_read, arguments)

    def _run_once(self, arguments: Arguments, garbage: int) -> launch.Fault | None:
        """Gives its read of garbage, if it made one. It runs in a thread, so that this one can be stopped."""
        __tracebackhide__ = True
        program, shared = self.program, self.program.shared_variables
        grid = launch.Launch(
            grid=self.grid,
            block=self.block,
            shared_bytes=self.dynamic_shared_bytes,
            cluster=1,
            flushes=True,
            dynamic_shared=program.dynamic_shared,
            variables=(launch.SharedVariable * len(shared))(*shared),
            variable_count=len(shared),
            static_shared_bytes=self.static_shared_bytes,
            garbage=garbage,
            repeats=garbage != frames.GARBAGE,
        )
        regions = (
            arguments.region,
            launch.Region(program.base, len(program.rights), program.rights.ctypes.data),
        )
        with ThreadPoolExecutor(1) as worker:
            try:
                running = worker.submit(
                    launch.run, program.runtime, program.kernels[self.name], arguments.values, regions, grid
                )
                while wait([running], timeout=0.1).not_done:  # not every interrupt ends a wait
                    pass
            finally:
                launch.stop(program.runtime, grid)
        if fault := running.result():
            raise self._error(fault, arguments)
        if grid.trusts_order:
            _say_order_is_trusted()
        return grid.garbage_read if grid.garbage_read.kind else None

    def _error(self, fault: launch.Fault, arguments: Arguments) -> faults.KernelFault:
        place = arguments.place_of(fault.address or 0) if b"arrays" in fault.kind or fault.address else ""
        return faults.located(faults.described(self.name, fault, place), fault, self.program)


@cache
def _say_order_is_trusted() -> None:
    warnings.warn(
        "cuquant.testing found no race in a kernel whose blocks signal one another through memory. But it "
        "runs blocks one at a time and in order, so it has not checked that each waits for long enough",
        stacklevel=1,
    )


def _assign(targets: Sequence[Bytes], values: Sequence[Bytes]) -> None:
    for target, value in zip(targets, values, strict=True):
        np.copyto(target, value)
