"""Figures and tables, as the command and `compare` both show them."""

import math
from collections.abc import Sequence

HEADINGS = ("bits/value", "rel. error", "SNR")


def figures(bits: float, relative_error: float, snr_db: float) -> tuple[str, str, str]:
    return f"{bits:.3f}", f"{relative_error:.2%}", "exact" if snr_db == math.inf else f"{snr_db:.1f} dB"


def columns(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{alignment}{width}" for alignment, width in zip(alignments, widths, strict=True)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]
