"""`cuquant check`, with the CPU build in the place of a GPU."""

import multiprocessing
import os
import re
from functools import partial
from unittest import mock

import numpy as np
import pytest

from cuquant._cli import check, main
from cuquant._cli.check.cases import CASES
from cuquant._cli.check.machine import Machine
from cuquant._cli.check.verdicts import Case, Place, judge
from cuquant._cli.check.workers import Failure, run_apart
from cuquant._launch import Launch
from cuquant._ops import planned

from ..support import plans, targets
from ..support.products import placed
from . import check_places

BY_NAME = {case.name: case for case in CASES}


def report(capsys, place, cases, speeds=check_places.speeds):
    """The exit status, the cells after each row's name, and the last line."""
    status = check.report(Machine({"GPU": "none at all"}, 1, place, speeds), cases)
    lines = capsys.readouterr().out.splitlines()
    rows = (re.split(r"  +", line.strip()) for line in lines)
    return status, {name: cells for name, *cells in rows}, lines[-1]


@pytest.mark.parametrize("name", BY_NAME)
def test_each_case_passes_on_the_cpu_build(name):
    verdict = judge(BY_NAME[name], check_places.on_cpu_build)
    assert verdict.is_right, verdict.detail


@pytest.mark.parametrize("arch", [75, 80, 89, 90, 100, 120])
def test_the_cases_reach_every_product_kernel_that_a_gpu_uses(arch):
    gpu = plans.gpu_of(arch)._replace(prefers_library=arch == 100)
    target, reached = targets.emulated(gpu), set()

    def names_of_steps(operation, specs):
        steps = planned(operation, gpu, specs | operation.results(specs)).steps
        return {step.kernel.name if isinstance(step, Launch) else "library" for step in steps}

    def only_plan(operation, inputs, outs):
        reached.update(names_of_steps(operation, target.backend.specs(inputs)))
        return [None]

    with target.active(), mock.patch.object(target.backend, "run", only_plan):
        for case in (case for case in CASES if " x " in case.name):
            case.compute(Place(np, partial(placed, target)))
    for pair in (None, None), (None, "int4"), ("fp8", "fp8_block"), ("int8_row", "int8_row"):
        for rows in 1, 12, 64, 4096:
            # The cases of casts run the kernel that dequantizes.
            assert names_of_steps(*plans.multiplying(*pair, rows)) - {"dequantize"} <= reached


def test_a_fault_in_a_kernel_is_reported_in_its_own_row(capsys):
    targets.need_compiler()
    truncating = partial(check_places.on_cpu_build, "__float2int_rn(value)", "int(value) + 3")
    cases = [BY_NAME["a gate and a cast"], BY_NAME["a write to a plain cache"]]
    status, rows, summary = report(capsys, truncating, cases)
    assert (status, summary) == (1, "1 of 2 cases matched the reference. Please report all of this output.")
    assert rows["a gate and a cast"][0] == "WRONG"
    assert rows["a write to a plain cache"] == ["ok", "the same bits"]


def test_it_goes_on_after_a_wrong_result_an_error_and_a_crash(capsys):
    kinds = "nothing", "one value", "nan", "error", "crash"
    cases = [Case(how, partial(check_places.misbehaving, how), 0.01) for how in kinds]
    cases.append(cases[1]._replace(name="bits", limit=0))
    status, rows, summary = report(capsys, check_places.elsewhere, cases)
    assert (status, summary[:12]) == (1, "1 of 6 cases")
    assert [rows[case.name] for case in cases] == [
        ["ok", "differs by 0.0e+00, and may by 1e-02"],
        ["WRONG", "differs by 5.0e-02, and may by 1e-02"],
        ["WRONG", "it has NaN or infinity"],
        ["FAILED", "RuntimeError: an illegal memory access"],
        ["FAILED", "its process crashed (Killed)"],
        ["WRONG", "1 of 1,003 values differ"],
    ]
    assert not multiprocessing.active_children()


def test_it_succeeds_only_if_the_timing_ran_too(capsys):
    cases = [Case("right", partial(check_places.misbehaving, None), 0)]
    status, rows, summary = report(capsys, check_places.elsewhere, cases)
    assert (status, summary) == (0, "1 of 1 case matched the reference.")
    assert (rows["GPU"], rows["plain"]) == (["none at all"], ["1.0"])

    status, rows, _ = report(capsys, check_places.elsewhere, cases, speeds=partial(os._exit, 7))
    assert status == 1
    assert "Timing FAILED: its process crashed (exit status 7)" in rows


def test_a_job_that_hangs_is_stopped():
    assert run_apart([check_places.hang], 1, 0.5) == [Failure("it had not ended after 0.5 seconds")]
    assert not multiprocessing.active_children()


def test_it_says_when_there_is_no_gpu(capsys):
    with mock.patch.object(check, "why_no_gpu", return_value="no CUDA device is visible"):
        assert main(["check"]) == 3
    assert capsys.readouterr() == (
        "",
        "cuquant: there is no GPU to check, because no CUDA device is visible\n",
    )


def test_a_real_gpu_passes(cupy, capsys):
    assert main(["check"]) == 0
    assert f"{len(CASES)} of {len(CASES)} cases matched" in capsys.readouterr().out
