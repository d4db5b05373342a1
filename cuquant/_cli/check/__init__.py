"""`cuquant check`: holds each kind of kernel to the reference on this GPU, and times a few products."""

from collections.abc import Sequence
from functools import partial

from ..._backends.probe import why_no_gpu
from ..._progress import progress
from ..stderr import warn
from ..text import count, paragraphs, table
from .cases import CASES
from .machine import Machine, this_machine
from .verdicts import Case, Verdict, judge
from .workers import Failure, run_apart

ALL_RIGHT, NOT_RIGHT, NO_GPU = 0, 1, 3  # exit statuses; argparse has 2

_MOST_SECONDS = 300  # for one case. It must be ample for compiling on a slow and busy CPU


def run() -> int:
    """Print the report, and return the exit status."""
    if reason := why_no_gpu():
        warn(f"there is no GPU to check, because {reason}")
        return NO_GPU
    return report(this_machine(), CASES)


def report(machine: Machine, cases: Sequence[Case]) -> int:
    print(paragraphs(table([*machine.facts.items()], "<<")), end="\n\n", flush=True)

    # The last cases compile the most, so they start first.
    jobs = [partial(judge, case, machine.place) for case in reversed(cases)]
    with progress(len(jobs), " cases") as advance:
        verdicts = run_apart(jobs, machine.processes, _MOST_SECONDS, partial(advance, 1))[::-1]
    rows = [(case.name, *_cells(verdict)) for case, verdict in zip(cases, verdicts, strict=True)]
    print(
        paragraphs(table([("case", "result", "against the reference"), *rows], "<<<")), end="\n\n", flush=True
    )

    (speeds,) = run_apart([machine.speeds], 1, _MOST_SECONDS)  # with the GPU to itself
    if isinstance(speeds, Failure):
        timing = [f"  Timing FAILED: {speeds.reason}"]
    else:
        timing = table(speeds, "<" + ">" * (len(speeds[0]) - 1))

    faults = sum(isinstance(verdict, Failure) or not verdict.is_right for verdict in verdicts)
    is_right = not faults and not isinstance(speeds, Failure)
    summary = f"{len(cases) - faults} of {count(len(cases), 'case')} matched the reference."
    print(
        paragraphs(timing, [summary if is_right else f"{summary} Please report all of this output."]),
        flush=True,
    )
    return ALL_RIGHT if is_right else NOT_RIGHT


def _cells(verdict: Verdict | Failure) -> tuple[str, str]:
    if isinstance(verdict, Failure):
        return "FAILED", verdict.reason
    return "ok" if verdict.is_right else "WRONG", verdict.detail
