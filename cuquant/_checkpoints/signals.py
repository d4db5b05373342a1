"""Turns signals into an exception, so that a command can clean up."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Stopped(BaseException):
    """Ends the command quietly. The argument is the number of the signal."""


@contextmanager
def signals_raising() -> Iterator[None]:
    """The first signal raises, so that `finally` runs. Later ones are ignored, so that it finishes."""

    def stop(number: int, frame: object) -> None:
        for each in caught:
            signal.signal(each, signal.SIG_IGN)
        raise Stopped(number)

    # Under nohup SIGHUP is ignored, and stays so. Only the main thread may set handlers.
    caught = [number for number in _SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, stop) for number in caught if on_main_thread}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
