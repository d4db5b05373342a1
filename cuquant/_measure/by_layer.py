"""What `compare` returns for a model or a tree, and how it is shown."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from .._display import Records, pyplot
from .._formats.rotations import Rotation
from .._formats.schemes import Scheme, as_scheme, scheme_name

_MOST_LABELS = 40  # of layers in a plot
_LONGEST_LABEL = 48  # characters


class LayerRecord(NamedTuple):
    """What one scheme costs one layer, under one rotation."""

    layer: str
    scheme: str | Scheme
    rotation: Rotation | None
    bits: float
    relative_error: float
    snr_db: float


class LayerComparison(Records[LayerRecord]):
    """The records of `cuquant.compare`. It prints as a table of errors with a row for each layer."""

    def _errors(self) -> tuple[list[str], dict[str, dict[str, float]]]:
        """The layers, and their errors by the name of the trial."""
        errors: dict[str, dict[str, float]] = {}
        for record in self:
            trial = scheme_name(as_scheme(record.scheme)) + (
                f", {record.rotation}" if record.rotation else ""
            )
            errors.setdefault(trial, {})[record.layer] = record.relative_error
        return list(dict.fromkeys(record.layer for record in self)), errors

    def _table(self) -> tuple[list[tuple[str, ...]], str]:
        layers, errors = self._errors()
        rows = [
            (layer, *(f"{trial[layer]:.2%}" if layer in trial else "" for trial in errors.values()))
            for layer in layers
        ]
        return [("layer", *errors), *rows], "<" + ">" * len(errors)

    def plot(self, ax: Any = None) -> Any:
        """Draw each layer's relative error, with a colour for each scheme and rotation.

        If there is no room for all the layers' names, those with the largest errors are named.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw. By default, in a new figure.

        Returns
        -------
        matplotlib.axes.Axes

        Examples
        --------
        >>> tree = {"up": np.ones((8, 128)), "down": np.ones((8, 128))}
        >>> [label.get_text() for label in cuquant.compare(tree).plot().get_yticklabels()]
        ['down', 'up']
        """
        layers, errors = self._errors()
        if ax is None:
            height = 1.5 + 0.18 * min(len(layers), _MOST_LABELS)
            _, ax = pyplot().subplots(figsize=(8, height), layout="constrained")
        places = {layer: place for place, layer in enumerate(layers)}
        for trial, by_layer in errors.items():
            percentages = [100 * error for error in by_layer.values()]
            size = 5 if len(layers) <= _MOST_LABELS else 3
            ax.plot(percentages, [*map(places.get, by_layer)], "o", markersize=size, label=trial)

        worst_first = (places[r.layer] for r in sorted(self, key=lambda record: -record.relative_error))
        named = _spaced(worst_first, gap=len(layers) / _MOST_LABELS)
        ax.set_yticks(
            named, [_shortened(layers[place]) for place in named], fontsize="small", parse_math=False
        )
        ax.set(xlabel="relative error (%)", xlim=(0, None))
        ax.yaxis.set_inverted(True)  # as in the table
        ax.grid(axis="y", alpha=0.3)
        ax.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=3)
        return ax


def _spaced(places: Iterable[int], gap: float) -> list[int]:
    """Take each in turn, unless it is too near one that was taken."""
    taken: list[int] = []
    for place in places:
        if all(abs(place - other) >= gap for other in taken):
            taken.append(place)
    return sorted(taken)


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_LABEL else "..." + name[3 - _LONGEST_LABEL :]
