"""Runs jobs in other processes, since a kernel that faults ruins CUDA for all that follows in its own."""

import multiprocessing
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

_LONGEST_REASON = 200  # characters: a compiler's error may quote pages


class Failure(NamedTuple):
    """What a job gives if it raised, crashed or hung."""

    reason: str


def run_apart(
    jobs: Sequence[Callable[[], T]],
    processes: int,
    seconds: float,
    on_each: Callable[[], object] = lambda: None,
) -> list[T | Failure]:
    """Give each job's result, or its failure if it has none within `seconds`. Jobs must be picklable."""
    waiting = deque(enumerate(jobs))
    results: dict[int, T | Failure] = {}
    idle: list[_Worker] = []
    busy: dict[_Worker, int] = {}  # with the index of its job
    try:
        while waiting or busy:
            while waiting and len(busy) < processes:
                worker = idle.pop() if idle else _Worker()
                busy[worker], job = waiting.popleft()
                worker.start(job, seconds)
            first_deadline = min(worker.deadline for worker in busy)
            wait([worker.pipe for worker in busy], timeout=first_deadline - time.monotonic())
            for worker in [worker for worker in busy if worker.is_done()]:
                result = worker.result()
                results[busy.pop(worker)] = result
                if isinstance(result, Failure):
                    worker.stop()
                else:
                    idle.append(worker)
                on_each()
    finally:
        for worker in *idle, *busy:
            worker.stop()
    return [results[index] for index in range(len(jobs))]


class _Worker:
    """A process that takes one job at a time."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end,), daemon=True)
        self._process.start()
        far_end.close()  # so that the pipe ends when the process does

    def start(self, job: Callable[[], object], seconds: float) -> None:
        self._seconds, self.deadline = seconds, time.monotonic() + seconds
        self.pipe.send(job)

    def is_done(self) -> bool:
        return self.pipe.poll() or time.monotonic() >= self.deadline

    def result(self) -> Any:
        if not self.pipe.poll():
            return Failure(f"it had not ended after {self._seconds:g} seconds")
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            status = self._process.exitcode or 0
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return Failure(f"its process crashed ({cause})")

    def stop(self) -> None:
        self._process.kill()  # an orderly exit would wait for a kernel that hangs
        self._process.join()
        self.pipe.close()


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets it too, and stops this process
    while True:
        try:
            job = pipe.recv()
        except EOFError:  # the parent was killed
            return
        try:
            result = job()
        except Exception as error:
            result = Failure(" ".join([f"{type(error).__name__}:", *str(error).split()])[:_LONGEST_REASON])
        pipe.send(result)
