"""`cuquant convert`: what a conversion did, or would do, as text."""

from collections.abc import Sequence
from pathlib import Path

from .._checkpoints.block_fp8 import BlockFP8
from .._checkpoints.contents import is_weights
from .._checkpoints.conversion import Conversion, prepare
from .._checkpoints.destination import check_destination, creating, size_text
from .._checkpoints.write import write_model
from .._measure.hardware import Device, choose_device
from .signals import signals_raising
from .stderr import progress, warn
from .text import by_reason, computed_by, count, paragraphs, table

_FILES_NAMED = 12


def run(source: str, destination: str, skip: Sequence[str], include: Sequence[str], dry_run: bool) -> str:
    path = check_destination(destination)  # before any download
    plan = prepare(source, BlockFP8(), skip, warn, include)
    if dry_run:
        return _listing(plan, path)
    plan.require_work()
    device = choose_device()
    with signals_raising(), creating(path, plan.size) as draft, progress(plan.source_size, "B") as advance:
        errors = write_model(plan, device, draft, advance)
    return _summary(plan, path, device, errors)


def _listing(plan: Conversion, destination: Path) -> str:
    rows = []
    for name, stored in sorted(plan.model.tensors.items()):
        action = "leave" if name in plan.left else "convert"
        rows.append((action, name, stored.dtype, " x ".join(map(str, stored.shape)), plan.left.get(name, "")))
    return paragraphs(
        table(rows, "<<<><"),
        [f"Would convert {_converted(plan)}"],
        by_reason("Would leave {} unchanged:", plan.left),
        _files("Would copy", plan.copied) + _files("Would not copy", plan.not_copied),
        [_sizes(plan), f"This was a dry run: {destination} was not written."],
    )


def _summary(plan: Conversion, destination: Path, device: Device, errors: dict[str, float]) -> str:
    worst = max(errors, key=errors.__getitem__)
    return paragraphs(
        [f"Converted {_converted(plan)}", computed_by(device)],
        by_reason("Left {} unchanged:", plan.left),
        _files("Copied", plan.copied) + _files("Did not copy", plan.not_copied),
        [_sizes(plan), f"Worst relative error: {errors[worst]:.2%}, in {worst}", f"Wrote {destination}"],
    )


def _converted(plan: Conversion) -> str:
    number, side = len(plan.model.tensors) - len(plan.left), plan.format.block
    return f"{count(number, 'tensor')} of {plan.source} to FP8 in {side} x {side} blocks."


def _files(verb: str, names: list[str]) -> list[str]:
    """The first few, and every file of weights."""
    named = [name for number, name in enumerate(names) if number < _FILES_NAMED or is_weights(name)]
    return [f"{verb} {', '.join(named)}{', ...' if named != names else ''}"] if names else []


def _sizes(plan: Conversion) -> str:
    before, after = plan.source_size, plan.size
    share = f" ({after / before:.0%})" if before else ""
    return f"Size of the tensors: {size_text(before)} -> {size_text(after)}{share}"
