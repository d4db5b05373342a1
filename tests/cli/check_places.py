"""What the tests of `cuquant check` hand to its workers. Each of them imports this, so it imports little."""

import os
import signal
import time
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np

from cuquant._cli.check.verdicts import Place


@contextmanager
def on_cpu_build(right=None, wrong=None):
    """Hopper's kernels, with any fault planted in their source."""
    from cuquant._models.runners import HostRunner

    from ..models.test_kernels import EmulatedRunner
    from ..support import targets
    from ..support.products import placed

    target = targets.get("cpu90")
    if right:
        target = targets.emulated(targets.HOPPER, edit=lambda code: code.replace(right, wrong))
    # A case makes the model that it tests, and then the reference's.
    runners = iter((EmulatedRunner, HostRunner))
    with target.active(), mock.patch("cuquant._models.runners.HostRunner", lambda *a: next(runners)(*a)):
        yield Place(np, partial(placed, target))


@contextmanager
def elsewhere():
    """The reference again, in a place that a case can tell from the first."""
    yield Place(None, np.copy)


def misbehaving(how, place):
    values = np.ones(1000, np.float32)
    match how if place.xp is None else None:
        case "one value":
            values[-1] = 1.1
        case "nan":
            values[-1] = np.nan
        case "error":
            raise RuntimeError("an illegal\nmemory access")
        case "crash":
            os.kill(os.getpid(), signal.SIGKILL)
    return [np.ones(3), values]


def hang():
    time.sleep(600)


def speeds():
    return [["product", "M = 1"], ["plain", "1.0"]]
