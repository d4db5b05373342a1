"""Figures, tables and plots, as the commands and a notebook show them."""

import html
import math
from collections.abc import Sequence
from typing import Any, TypeVar

HEADINGS = ("bits/value", "rel. error", "SNR")

_Record = TypeVar("_Record")


def figures(bits: float, relative_error: float, snr_db: float) -> tuple[str, str, str]:
    return f"{bits:.3f}", f"{relative_error:.2%}", "exact" if snr_db == math.inf else f"{snr_db:.1f} dB"


def size_text(nbytes: int) -> str:
    for unit, name in (1e9, "GB"), (1e6, "MB"):
        if nbytes >= unit:
            return f"{nbytes / unit:.1f} {name}"
    return f"{nbytes / 1e3:.1f} kB"


def columns(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{alignment}{width}" for alignment, width in zip(alignments, widths, strict=True)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]


def html_table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """The first row holds the headings."""
    sides = ["left" if alignment == "<" else "right" for alignment in alignments]

    def html_row(tag: str, cells: Sequence[str]) -> str:
        marked = (
            f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>'
            for cell, side in zip(cells, sides, strict=True)
        )
        return f"<tr>{''.join(marked)}</tr>"

    body = "\n".join(html_row("td", row) for row in rows[1:])
    return f"<table>\n<thead>{html_row('th', rows[0])}</thead>\n<tbody>\n{body}\n</tbody>\n</table>"


class Records(tuple[_Record, ...]):
    """A tuple that prints as a table, and so does a slice of it."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return type(self)(found) if isinstance(index, slice) else found

    def __repr__(self) -> str:
        return "\n".join(columns(*self._table()))

    def _repr_html_(self) -> str:
        return html_table(*self._table())

    def _table(self) -> tuple[list[tuple[str, ...]], str]:
        """The headings and the rows, and the columns' alignments."""
        raise NotImplementedError


def html_paragraph(text: str) -> str:
    return f"<p>{html.escape(text)}</p>"


def pyplot() -> Any:
    """For those who plot. Nothing else needs matplotlib."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plot() needs matplotlib: pip install matplotlib") from error
    return pyplot
