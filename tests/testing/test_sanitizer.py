"""The compute_sanitizer decorator: its logic with a fake sanitizer, and planted faults with the real one.

A decorated test here runs twice, as any does. `IN_CHILD` tells the runs apart.
"""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuquant.testing import ComputeSanitizerTool, _sanitizer_parent, assert_equal, compute_sanitizer
from cuquant.testing._target import TOOL_VARIABLE

IN_CHILD = TOOL_VARIABLE in os.environ
MEMCHECK, RACECHECK = ComputeSanitizerTool.MEMCHECK, ComputeSanitizerTool.RACECHECK

CLEAN = "========= ERROR SUMMARY: 0 errors"
NO_RACES = "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)"
WARNING = "========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)"
OVERRUN = """========= Invalid __global__ write of size 4 bytes
========= ERROR SUMMARY: 28 errors
========= ERROR SUMMARY: 18 errors were not printed. Use --print-limit option to adjust the number"""
NO_CUDA = "========= Error: Target application terminated before first instrumented API call"

FAKE = """#!/bin/sh
echo "$@" >> "$0.calls"
while [ "${1#--}" != "$1" ]; do shift; done
"$@"
status=$?
cat "$0.report"
exit $status
"""


def ends_with(outcome, *patterns):
    """Above compute_sanitizer: the test must fail or skip, with a message that has all of these."""

    def decorate(test):
        @functools.wraps(test)
        def wrapper(**fixtures):
            with pytest.raises(outcome) as raised:
                test(**fixtures)
            for pattern in patterns:
                assert re.search(pattern, str(raised.value)), f"no {pattern!r} in:\n{raised.value}"

        return test if IN_CHILD else wrapper

    return decorate


@pytest.fixture(autouse=True)
def _not_switched_off(monkeypatch):
    monkeypatch.delenv("SKIP_COMPUTE_SANITIZER", raising=False)


@pytest.fixture
def fake(tmp_path, monkeypatch):
    """A sanitizer on PATH that runs its program, and then prints `report`."""
    script = tmp_path / "compute-sanitizer"
    script.write_text(FAKE)
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    (report := script.with_suffix(".report")).write_text(CLEAN)
    return SimpleNamespace(script=script, report=report, calls=script.with_suffix(".calls"))


@pytest.fixture
def children(monkeypatch):
    """The tools that children would have been started for."""
    tools = []
    monkeypatch.setattr(_sanitizer_parent, "run_again", lambda request, tool: tools.append(tool))
    return tools


@pytest.mark.parametrize(
    ("options", "arguments", "tools"),
    [
        ({}, {}, ["memcheck"]),
        ({"width": 129, "dtype": "int8"}, {}, ["memcheck"]),
        ({"width": 128, "dtype": "int8"}, {}, []),
        ({"dtype": "int8"}, {"dtype": "float16"}, []),
        ({}, {"run_sanitizer": False}, []),
        ({"tools_to_check": RACECHECK}, {}, ["racecheck"]),
        ({"tools_to_check": ComputeSanitizerTool}, {}, ["memcheck", "racecheck", "synccheck", "initcheck"]),
    ],
)
def test_which_cases_run_again(children, request, options, arguments, tools):
    plain = []

    @compute_sanitizer(**options)
    def test(width, dtype="int8", run_sanitizer=True):
        plain.append(width)

    test(width=129, request=request, **arguments)
    assert (plain, children) == ([129], tools)


def test_the_environment_can_leave_only_the_plain_run(children, request, monkeypatch):
    monkeypatch.setenv("SKIP_COMPUTE_SANITIZER", "1")
    plain = []
    compute_sanitizer()(lambda request: plain.append(request))(request=request)
    assert (plain, children) == ([request], [])


def test_a_plain_failure_starts_no_child(children, request):
    with pytest.raises(AssertionError, match="expected 1, got 2"):
        compute_sanitizer()(lambda: assert_equal(1, 2))(request=request)
    assert not children


@pytest.mark.parametrize("options", [{}, {"clear_cache": True}, {"clear_torch_cache": True}])
def test_clearing_the_pool(children, request, monkeypatch, options):
    monkeypatch.setitem(sys.modules, "cupy", cupy := mock.Mock())
    compute_sanitizer(**options)(lambda: None)(request=request)
    assert cupy.get_default_memory_pool().free_all_blocks.call_count == len(options)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: compute_sanitizer(widht=1)(lambda width: 0), TypeError, "'widht'.* it takes width, tools_"),
        (lambda: compute_sanitizer(tools_to_check=["leak"]), ValueError, r"'initcheck', got \['leak'\]"),
        (lambda: compute_sanitizer(tools_to_check=[]), ValueError, r"tools_to_check must list.*got \[\]"),
        (lambda: compute_sanitizer()(Path), TypeError, "must decorate a plain test function"),
        (lambda: compute_sanitizer()(lambda: 0)(), TypeError, "needs pytest to call"),
    ],
)
def test_misuse(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()


def test_it_refuses_to_stand_below_given(request):
    test = given(x=st.none())(compute_sanitizer()(lambda x: None))
    with pytest.raises(TypeError, match="must stand above @given"):
        test(request=request)


def test_where_the_sanitizer_is_looked_for(fake, request, monkeypatch, tmp_path):
    assert _sanitizer_parent.find_sanitizer() == str(fake.script)
    (toolkit := tmp_path / "cuda").mkdir()
    for name in "PATH", "CUDA_HOME", "CUDA_PATH":
        monkeypatch.setenv(name, str(toolkit))
    monkeypatch.setattr(_sanitizer_parent, "_USUAL_TOOLKIT", str(toolkit))
    with pytest.raises(pytest.skip.Exception, match="compute-sanitizer was not found on PATH"):
        compute_sanitizer()(lambda: None)(request=request)
    (toolkit / "bin").mkdir()
    moved = fake.script.rename(toolkit / "bin" / fake.script.name)
    assert _sanitizer_parent.find_sanitizer() == str(moved)


@pytest.mark.parametrize(
    ("status", "output", "outcome", "problem"),
    [
        (0, CLEAN, "passed", None),
        (0, NO_RACES, "passed", None),
        (0, WARNING, "passed", "RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)"),
        (86, OVERRUN, "failed", "ERROR SUMMARY: 28 errors"),
        (0, CLEAN, "was skipped (why)", "in the child process the test was skipped (why)"),
        (255, NO_CUDA, "passed", "the sanitizer checked nothing: it could not attach, or saw no CUDA call"),
        (-11, CLEAN, "passed", "the child process exited with status -11"),
    ],
)
def test_only_a_clean_run_passes(status, output, outcome, problem):
    assert _sanitizer_parent._problem(status, output, outcome) == problem


@ends_with(AssertionError, "test did not finish", "first line", r"\[\d+ characters left out\]", "last line")
@compute_sanitizer()
def test_a_sanitizer_that_never_starts_the_test(fake):
    fake.script.write_text("#!/bin/sh\necho first line; seq 100000; echo last line\n")


@ends_with(
    AssertionError, "^test_a_report_fails.* memcheck: ERROR SUMMARY: 28 errors\n", "Invalid __global__"
)
@compute_sanitizer()
def test_a_report_fails_the_test(fake):
    fake.report.write_text(OVERRUN)


@ends_with(AssertionError, "in the child process the test failed", "only under the sanitizer")
@compute_sanitizer()
def test_a_failure_in_the_child_alone(fake):
    assert not IN_CHILD, "only under the sanitizer"


@pytest.mark.parametrize("process", [IN_CHILD])
@ends_with(AssertionError, r"was not collected \(its ID must be the same in every process\)")
@compute_sanitizer()
def test_an_id_that_differs_in_the_child(fake, process):
    assert not process


@ends_with(pytest.skip.Exception, "nothing to check: CUQUANT_INTERPRET=1 is set")
@compute_sanitizer()
def test_a_sanitizer_with_no_gpu_skips(fake, monkeypatch):
    monkeypatch.setenv("CUQUANT_INTERPRET", "1")
    fake.report.write_text(NO_CUDA)


@compute_sanitizer()
@settings(max_examples=2)
@given(x=st.integers(0, 9))
def test_above_given_the_child_has_no_pool(fake, x):
    if cupy := sys.modules.get("cupy"):
        assert (cupy.cuda.get_allocator() != cupy.get_default_memory_pool().malloc) == IN_CHILD


PROJECT = """
import os, pytest
from cuquant.testing import compute_sanitizer

class TestKernel:
    @pytest.mark.parametrize("name", ["a::b [c]", "a"])
    @compute_sanitizer(name="a::b [c]", tools_to_check=["racecheck"])
    def test_it(self, name, pytestconfig):
        with open(pytestconfig.getoption("runs"), "a") as runs:
            print(name, os.environ.get("CUQUANT_SANITIZER_TOOL"), file=runs)
"""


def test_one_case_runs_again_in_another_project_under_xdist(fake, tmp_path):
    (project := tmp_path / "my project").mkdir()
    (project / "conftest.py").write_text("def pytest_addoption(parser): parser.addoption('--runs')")
    (project / "test_kernel.py").write_text(PROJECT)
    command = [sys.executable, "-m", "pytest", "-n1", "--runs=runs.txt", "--junitxml=report.xml"]
    result = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert "2 passed" in result.stdout, result.stdout + result.stderr
    assert (project / "runs.txt").read_text().splitlines() == [
        "a::b [c] None",
        "a::b [c] racecheck",
        "a None",
    ]
    (call,) = fake.calls.read_text().splitlines()
    assert call.startswith("--tool=racecheck --error-exitcode=")


@pytest.fixture
def launch(cupy):
    """Runs a kernel of planted.cu in one block of 128 threads, and returns what it left in the array."""
    code = Path(__file__).with_name("planted.cu").read_text()

    def run(name, values, *scalars):
        values = cupy.asarray(values, np.int32)
        cupy.RawKernel(code, name, ("-lineinfo",))((1,), (128,), (values, *map(np.int32, scalars)))
        return values.get()

    return run


@compute_sanitizer(tools_to_check=[MEMCHECK, RACECHECK])
def test_clean_kernels_pass(launch):
    assert_equal(np.arange(100), launch("fill", np.zeros(100), 100))
    assert_equal(np.arange(128)[::-1], launch("reverse_with_barrier", np.arange(128)))


@ends_with(AssertionError, "memcheck: ERROR SUMMARY: [1-9]", "Invalid __global__ write of size 4", "at fill")
@compute_sanitizer()
def test_a_planted_overrun_fails(launch):
    # The pool rounds 400 bytes up to 512, so this harms nothing, and only a child with no pool can see it.
    assert_equal(np.arange(100), launch("fill", np.zeros(100), 101))


@ends_with(AssertionError, "racecheck: RACECHECK SUMMARY: [1-9]", "Race reported between", "reverse")
@compute_sanitizer(tools_to_check=[RACECHECK])
def test_a_planted_race_fails(launch):
    launch("reverse_without_barrier", np.arange(128))
