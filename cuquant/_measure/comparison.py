"""What `compare` returns, and how it is shown."""

import math
from typing import Any, NamedTuple

from .._display import HEADINGS, Records, figures, pyplot
from .._formats.rotations import Rotation
from .._formats.schemes import Scheme

_ALIGNMENTS = "<<>>>"


class Record(NamedTuple):
    """What one scheme costs under one rotation."""

    scheme: str | Scheme
    rotation: Rotation | None
    bits: float
    relative_error: float
    snr_db: float


class Comparison(Records[Record]):
    """The records of `cuquant.compare`. It prints as a table, and so does a slice of it."""

    def _table(self) -> tuple[list[tuple[str, ...]], str]:
        rows = ((str(r.scheme), str(r.rotation), *figures(r.bits, r.relative_error, r.snr_db)) for r in self)
        return [("scheme", "rotation", *HEADINGS), *rows], _ALIGNMENTS

    def plot(self, ax: Any = None) -> Any:
        """Draw the relative errors as bars: a group for each scheme, and a colour for each rotation.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw. By default, in a new figure.

        Returns
        -------
        matplotlib.axes.Axes

        Examples
        --------
        >>> ax = cuquant.compare(np.linspace(-1, 1, 256), schemes=["int8", "nvfp4"]).plot()
        >>> [label.get_text() for label in ax.get_yticklabels()]
        ['int8, 8.25 bits', 'nvfp4, 4.62 bits']
        """
        ax = _new_axes(len(self)) if ax is None else ax
        bits = {record.scheme: record.bits for record in self}
        rotations = list(dict.fromkeys(record.rotation for record in self))
        for number, rotation in enumerate(rotations):
            errors = {r.scheme: r.relative_error for r in self if r.rotation == rotation}
            height = 0.8 / len(rotations)
            places = [[*bits].index(scheme) - 0.4 + (number + 0.5) * height for scheme in errors]
            lengths = [100 * error if math.isfinite(error) else 0 for error in errors.values()]
            bars = ax.barh(places, lengths, height, label=str(rotation or "no rotation"))
            ax.bar_label(bars, [f"{error:.2%}" for error in errors.values()], padding=2, fontsize="small")
        ax.set_yticks(range(len(bits)), [f"{scheme}, {size:.2f} bits" for scheme, size in bits.items()])
        ax.margins(x=0.12, y=0.02)  # room for the longest bar's label
        ax.yaxis.set_inverted(True)  # as in the table
        ax.set(xlabel="relative error (%)", xlim=(0, None))
        ax.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
        return ax


def _new_axes(bars: int) -> Any:
    return pyplot().subplots(figsize=(7, 1.2 + 0.2 * bars), layout="constrained")[1]
