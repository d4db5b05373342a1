"""What a conversion did, or would do, as text."""

from pathlib import Path

from ..._measure.hardware import Device
from ..text import by_reason, computed_by, count, paragraphs, size, some, table
from .layers import BLOCK
from .plan import Plan

_FILES_NAMED = 12


def listing(plan: Plan, destination: Path) -> str:
    rows = [
        (
            "leave" if name in plan.left else "convert",
            name,
            stored.dtype,
            " x ".join(map(str, stored.shape)),
            plan.left.get(name, ""),
        )
        for name, stored in sorted(plan.model.tensors.items())
    ]
    return paragraphs(
        table(rows, "<<<><"),
        [f"Would convert {_converted(plan)}"],
        _left("Would leave", plan),
        _files("Would copy", plan.copied) + _files("Would not copy", plan.not_copied),
        [_sizes(plan), f"This was a dry run: {destination} was not written."],
    )


def summary(plan: Plan, destination: Path, device: Device, errors: dict[str, float]) -> str:
    worst = max(errors, key=errors.__getitem__)
    return paragraphs(
        [f"Converted {_converted(plan)}", computed_by(device)],
        _left("Left", plan),
        _files("Copied", plan.copied) + _files("Did not copy", plan.not_copied),
        [_sizes(plan), f"Worst relative error: {errors[worst]:.2%}, in {worst}", f"Wrote {destination}"],
    )


def _converted(plan: Plan) -> str:
    return f"{count(len(plan.converted), 'tensor')} of {plan.source} to FP8 in {BLOCK} x {BLOCK} blocks."


def _left(verb: str, plan: Plan) -> list[str]:
    return (
        [f"{verb} {count(len(plan.left), 'tensor')} unchanged:", *by_reason(plan.left)] if plan.left else []
    )


def _files(verb: str, names: list[str]) -> list[str]:
    return [f"{verb} {some(names, _FILES_NAMED)}"] if names else []


def _sizes(plan: Plan) -> str:
    before = sum(stored.size for stored in plan.model.tensors.values())
    return f"Size of the tensors: {size(before)} -> {size(plan.size)} ({plan.size / before:.0%})"
