"""Starts one test in a child process under compute-sanitizer, and judges what comes back."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from .._backends.probe import why_no_gpu
from ._sanitizer_child import PASSED, Job, names_of
from ._target import TOOL_VARIABLE

_USUAL_TOOLKIT = "/usr/local/cuda"
_OPTIONS = [
    "--error-exitcode=86",
    "--target-processes=all",
    "--launch-timeout=600",  # imports come before the first CUDA call
    "--max-connections=128",  # each sanitizer takes a port, and xdist runs many at once
    "--print-limit=10",
    "--show-backtrace=device",  # the host's frames are those of the Python interpreter
]
_MEMCHECK_OPTIONS = [
    "--padding=256",  # or an overrun may land in the next allocation
    "--report-api-errors=no",  # libraries probe with calls that fail, and raise for those that matter
]
# The pools of JAX and PyTorch. CuPy's has no such switch, so the child turns it off itself.
_NO_POOLS = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
# The child must import the same cuquant as this process, however that was found.
_BOOTSTRAP = (
    "import json, sys; sys.path[:], job = json.load(open(sys.argv[1])); "
    "from cuquant.testing._sanitizer_child import Job, main; sys.exit(main(Job(*job)))"
)
# Past the print limit, a second line of this form counts only the errors that were left out.
_SUMMARY = re.compile(r"========= (?:ERROR|RACECHECK) SUMMARY: (\d+) (?!.*not printed).*")
_NOTHING_CHECKED = "the sanitizer checked nothing: it could not attach, or saw no CUDA call"
_MOST_CHARACTERS = 20_000


def find_sanitizer() -> str | None:
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), _USUAL_TOOLKIT]
    folders = [os.path.join(root, sub) for root in toolkits if root for sub in ("bin", "compute-sanitizer")]
    found = shutil.which("compute-sanitizer", path=os.pathsep.join([*os.get_exec_path(), *folders]))
    return found and os.path.abspath(found)


def run_again(request: pytest.FixtureRequest, tool: str) -> None:
    __tracebackhide__ = True
    if (sanitizer := find_sanitizer()) is None:
        pytest.skip(f"compute-sanitizer was not found on PATH, in CUDA_HOME, CUDA_PATH or {_USUAL_TOOLKIT}")
    invocation, path = request.config.invocation_params, request.path
    options = [f"--tool={tool}", *_OPTIONS, *(_MEMCHECK_OPTIONS if tool == "memcheck" else [])]

    with tempfile.TemporaryDirectory(prefix="cuquant-sanitizer-") as folder:
        # The same command line gives the same root, configuration, plugins and custom options.
        arguments = [os.fspath(argument) for argument in invocation.args]
        if hasattr(request.config, "cache"):
            arguments = ["-o", f"cache_dir={Path(folder, 'cache')}", *arguments]
        if request.config.pluginmanager.hasplugin("_cov"):
            arguments.append("--no-cov")  # one test would miss --cov-fail-under, and erase the parent's data
        # pytest takes no brackets in a path, so leave out what can be.
        file = path.relative_to(invocation.dir) if path.is_relative_to(invocation.dir) else path
        job, job_file = Job(arguments, str(file), names_of(request.node), folder), Path(folder, "job.json")
        job_file.write_text(json.dumps([list(map(str, sys.path)), job]))
        child = subprocess.run(
            [sanitizer, *options, sys.executable, "-c", _BOOTSTRAP, str(job_file)],
            cwd=invocation.dir,
            env=os.environ | _NO_POOLS | {TOOL_VARIABLE: tool},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        outcome = job.outcome_file.read_text("utf-8") if job.outcome_file.exists() else "did not finish"

    problem = _problem(child.returncode, child.stdout, outcome)
    # Only now, because a test of another library's kernels can use a GPU that CuPy cannot.
    if problem == _NOTHING_CHECKED and (reason := why_no_gpu()):
        pytest.skip(f"compute-sanitizer had nothing to check: {reason}")
    if problem:
        raise AssertionError(
            f"{request.node.name} under compute-sanitizer's {tool}: {problem}\n\n{_shortened(child.stdout)}"
        )


def _problem(status: int, output: str, outcome: str) -> str | None:
    """Only a passed test, a clean summary and a clean exit together are no problem."""
    summary = [None, *_SUMMARY.finditer(output)][-1]
    if summary and int(summary[1]):  # this counts racecheck's warnings too
        return summary[0].strip("= \r")
    if outcome != PASSED:
        return f"in the child process the test {outcome}"
    if summary is None:
        return _NOTHING_CHECKED
    return f"the child process exited with status {status}" if status else None


def _shortened(output: str) -> str:
    """The first error is at the start, and the summary at the end."""
    if len(output) <= _MOST_CHARACTERS:
        return output
    half = _MOST_CHARACTERS // 2
    return f"{output[:half]}\n[{len(output) - 2 * half} characters left out]\n{output[-half:]}"
