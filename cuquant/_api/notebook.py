"""A `Quantized` in a notebook. It shows shapes and dtypes only, so that nothing waits for a GPU."""

from math import prod

from .._display import html_table, size_text
from .._formats.schemes import scheme_name
from .._spec import Shape
from .fields import ARRAYS, Fields, backend_of


def as_html(q: Fields, unfolded: Shape | None = None) -> str | None:
    """None where JAX's tree functions have put something else in the place of its arrays."""
    arrays = [array for name in ARRAYS if (array := getattr(q, name)) is not None]
    try:
        place, nbytes = str(backend_of(q)), sum(array.nbytes for array in arrays)
    except (TypeError, AttributeError):
        return None
    values = prod(q.shape)
    rows = [
        ("Quantized" if unfolded is None else "Folded", f"in {place}"),
        ("shape", str(q.shape) if unfolded is None else f"{unfolded}, as matrices of {q.shape}"),
        ("scheme", f"{scheme_name(q.scheme)}, along axis {q.axis}"),
        *([("rotation", str(q.rotation))] if q.rotation else []),
        ("bits a value", f"{8 * nbytes / values:.3f}" if values else ""),
        (
            "bytes",
            f"{nbytes:,} ({size_text(nbytes)}), for {size_text(values * q.dtype.itemsize)} of {q.dtype}",
        ),
    ]
    return html_table(rows, "<<")
