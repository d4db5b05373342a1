"""Pieces of text that the commands share."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from .._display import columns
from .._measure.hardware import Device


def paragraphs(*sections: Sequence[str]) -> str:
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def computed_by(device: Device) -> str:
    how = "; samples match the reference" if device.is_gpu else f", because {device.why_no_gpu}"
    return f"Computed by {device.name}{how}."


def by_reason(heading: str, reasons: Mapping[str, str]) -> list[str]:
    """`heading` with the total in its `{}`, then each reason with its count of tensors and the first few."""
    names_for = defaultdict(list)
    for name, reason in reasons.items():
        names_for[reason].append(name)
    rows = [(reason, str(len(names)), some(names, 2)) for reason, names in names_for.items()]
    return [heading.format(count(len(reasons), "tensor")), *table(rows, "<><")] if rows else []


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")


def table(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    return [f"  {line}" for line in columns(rows, alignments)]
