"""`cuquant convert`: what a conversion did, or would do, as text."""

from pathlib import Path

from .._checkpoints.contents import is_weights
from .._checkpoints.conversion import Conversion
from .._checkpoints.destination import check_destination, creating
from .._checkpoints.options import Options
from .._checkpoints.signals import signals_raising
from .._convert.job import Outcome, prepare
from .._display import size_text
from .._formats.schemes import Scheme
from .._measure.hardware import Device, choose_device
from .._progress import progress
from .stderr import warn
from .text import by_reason, computed_by, count, paragraphs, table

_FILES_NAMED = 12


def run(source: str, destination: str, options: Options, dry_run: bool) -> str:
    path = check_destination(destination)  # before any download
    job = prepare(source, options, warn)
    plan = job.plan
    if dry_run:
        return _listing(plan, path)
    plan.require_work()
    device = choose_device()
    with signals_raising(), creating(path, plan.size) as draft, progress(job.size, "B") as advance:
        outcome = job.run(device, draft, advance)
    return _summary(plan, path, device, outcome)


def _listing(plan: Conversion, destination: Path) -> str:
    rows = []
    for name, stored in sorted(plan.source.tensors.items()):
        shape = " x ".join(map(str, stored.shape))
        rows.append((_action(plan, name), name, stored.dtype, shape, plan.left.get(name, "")))
    verdict = [f"Without {plan.loader_flag}, the command would fail."] if plan.misreadings else []
    return paragraphs(
        table(rows, "<<<><"),
        [f"Would convert {_converted(plan)}", *_split(plan)],
        _left(plan, "Would leave", "Would drop"),
        _files("Would copy", plan.source.copied) + _files("Would not copy", plan.source.not_copied),
        _limits(plan) + verdict,
        [_sizes(plan), f"This was a dry run: {destination} was not written."],
    )


def _action(plan: Conversion, name: str) -> str:
    if name not in plan.left:
        return "convert"
    if plan.source.is_quantized(name):
        return "dequantize"
    return "rotate" if plan.source.is_rewritten(name) else "leave"


def _summary(plan: Conversion, destination: Path, device: Device, outcome: Outcome) -> str:
    errors, divergences = outcome
    worst = max(errors, key=errors.__getitem__)
    return paragraphs(
        [f"Converted {_converted(plan)}", *_split(plan), computed_by(device)],
        _left(plan, "Left", "Dropped"),
        _files("Copied", plan.source.copied) + _files("Did not copy", plan.source.not_copied),
        _limits(plan),
        [_sizes(plan), f"Worst relative error: {errors[worst]:.2%}, in {worst}", f"Wrote {destination}"],
        [str(divergences)] if divergences else [],
    )


def _converted(plan: Conversion) -> str:
    target = _described(plan.writer.scheme) if plan.writer else "bfloat16"
    return f"{count(len(plan.converted), 'tensor')} of {plan.source.name} to {target}."


def _split(plan: Conversion) -> list[str]:
    stacks = {matrix.stack for matrix in plan.source.experts.values()}
    sentence = f"The experts in {count(len(stacks), 'stack')} get a tensor for each of their matrices."
    return [sentence] if stacks else []


def _described(scheme: Scheme) -> str:
    floats = {"e4m3": "FP8", "e2m1": "NVFP4" if scheme.scale == "nvfp4" else "MXFP4"}
    element = floats.get(scheme.element, scheme.element.upper())
    rows, cols = scheme.block or (None, None)
    if cols is None:
        return f"{element} by rows"
    if rows == 1:
        return f"{element} in groups of {cols}"
    scales = ", with powers of two as scales" if scheme.scale == "pow2" else ""
    return f"{element} in {rows} x {cols} blocks{scales}"


def _limits(plan: Conversion) -> list[str]:
    """Tell of every loader, since a model often outlives the one that it was made for."""
    return [f"{limit}." for limit in plan.limits]


def _left(plan: Conversion, leave: str, drop: str) -> list[str]:
    def reasons(action: str) -> dict[str, str]:
        return {name: reason for name, reason in plan.left.items() if _action(plan, name) == action}

    return [
        *by_reason(leave + " {} unchanged:", reasons("leave")),
        *by_reason(leave + " {} plain, with the rotation folded in:", reasons("rotate")),
        *by_reason(leave + " {} dequantized:", reasons("dequantize")),
        *by_reason(drop + " {}:", dict.fromkeys(plan.source.dropped, "for the old format's activations")),
        *(f"{advice}." for advice in plan.advice),
    ]


def _files(verb: str, names: list[str]) -> list[str]:
    """The first few, and every file of weights."""
    named = [name for number, name in enumerate(names) if number < _FILES_NAMED or is_weights(name)]
    return [f"{verb} {', '.join(named)}{', ...' if named != names else ''}"] if names else []


def _sizes(plan: Conversion) -> str:
    before, after = plan.source.size, plan.size
    share = f" ({after / before:.0%})" if before else ""
    return f"Size of the tensors: {size_text(before)} -> {size_text(after)}{share}"
