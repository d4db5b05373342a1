"""How a scheme is timed."""

import numpy as np

import cuquant
from cuquant._measure import cost
from cuquant._measure.hardware import Device


def test_throughput_leaves_out_the_warm_up_and_waits_for_the_device(monkeypatch):
    clock = {"now": 0, "queued": 0, "compiling": 1000}

    def launch(*arguments, **options):
        clock["now"] += clock.pop("compiling", 0)
        clock["queued"] += 2
        return cuquant.quantize(*arguments, **options)

    def synchronize():
        clock.update(now=clock["now"] + clock["queued"], queued=0)

    monkeypatch.setattr(cost, "quantize", launch)
    monkeypatch.setattr(cost, "perf_counter", lambda: clock["now"])
    device = Device(np, "a stand-in GPU", synchronize=synchronize)
    measured = cost.measure(device, "x", np.ones((1, 128), np.float32), "fp8", None, 128.0)
    assert measured.seconds == 2
    assert measured.gigabytes_per_second == (128 * 4 + 128 + 4) / 2 / 1e9
