"""Turns signals into an exception, so that a conversion can remove what it has written."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Stopped(BaseException):
    """A signal asked the process to end."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


@contextmanager
def signals_raising() -> Iterator[None]:
    """Raise `Stopped` for each signal that ends a command. One that is ignored, as under nohup, stays so."""
    heeded = [number for number in _SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    with _raising(heeded):
        yield


@contextmanager
def fatal_signals_deferred() -> Iterator[None]:
    """Let the block unwind before a signal kills the process. A program's own handlers stay in place."""
    fatal = [number for number in _SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    try:
        with _raising(fatal):
            yield
    except Stopped as stopped:
        signal.raise_signal(stopped.number)  # its default action is back
        raise


@contextmanager
def _raising(numbers: Iterable[int]) -> Iterator[None]:
    """The first signal raises, so that `finally` runs. Later ones are ignored, so that it finishes."""
    # Python lets only the main thread set handlers.
    on_main_thread = threading.current_thread() is threading.main_thread()
    caught = list(numbers) if on_main_thread else []

    def stop(number: int, frame: object) -> None:
        for each in caught:
            signal.signal(each, signal.SIG_IGN)
        raise Stopped(number)

    handlers = {number: signal.signal(number, stop) for number in caught}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
