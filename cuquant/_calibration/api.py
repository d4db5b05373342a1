"""`calibrate`."""

from collections.abc import Iterable

from .. import _backends
from .._api.quantized import Quantized
from .._api.rotate import rotate
from .._backends.foreign import takes_foreign
from .._formats.dtypes import FLOAT32, float_dtype
from .._formats.rotations import Rotation, resolved
from .._formats.schemes import Scheme
from .._spec import Array
from .libraries import gathered, is_known_not_finite, linear_algebra_on
from .rounding import checked_scheme, rounded
from .statistics import Statistics

_ROWS_AT_ONCE = 1 << 14  # which bounds the copies that widening, rotating and transposing make


@takes_foreign
def calibrate(
    weight: Array, scheme: str | Scheme, inputs: Array | Iterable[Array], *, rotation: Rotation | None = None
) -> Quantized:
    """Quantize a weight with the codes and scales that keep ``inputs @ weight.T`` close to what it was.

    The columns are rounded one after another, and each makes up for the errors of those before it. So the
    weight itself ends further from the original than `quantize` leaves it, while its products end closer.

    Parameters
    ----------
    weight : array
        Of shape ``(out, in)``: float16, bfloat16 or float32. float64 is treated as float32.
    scheme : str or Scheme
        Any of 4 bits, or one of 8 bits whose blocks are one row high.
    inputs : array or iterable of arrays
        Samples of what the layer will be given, of shape ``(..., in)``, on the device of `weight`. An
        iterable is read once, a batch at a time. Ten times as many rows as columns is a good start.
    rotation : Rotation, optional
        As in `quantize`. Give the weight and the inputs as they are before it.

    Returns
    -------
    Quantized
        An ordinary one, on the device of `weight`. int4's scales may be negative.

    Raises
    ------
    ValueError
        If there are no inputs, or they or the weight hold NaN or infinity. To find out, it waits for the GPU.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> weight = rng.standard_normal((64, 128), np.float32)
    >>> x = rng.standard_normal((2000, 128), np.float32).cumsum(axis=1)  # neighbours are alike
    >>> nearest, calibrated = cuquant.quantize(weight, "int4"), cuquant.calibrate(weight, "int4", x)
    >>> def error(q):
    ...     return np.linalg.norm(x @ q.T - x @ weight.T)
    >>> bool(error(calibrated) < error(nearest) / 5)
    True
    """
    scheme = checked_scheme(scheme)
    _backends.backend_of(weight, "weight")
    dtype = float_dtype(weight.dtype, "weight")
    if weight.ndim != 2:
        raise ValueError(f"weight must be a matrix of shape (out, in), got shape {weight.shape}")
    if rotation is not None:
        rotation, _ = resolved(rotation, weight.shape[1])

    with linear_algebra_on(weight):
        statistics = Statistics()
        for batch in _batches(inputs):
            _count(statistics, batch, weight, rotation)
        if weight.size and not statistics.rows:
            raise ValueError("inputs must have at least one row, got none")
        wide = gathered(weight).astype(FLOAT32)
        if is_known_not_finite(wide):
            raise ValueError("weight must be finite, got NaN or infinity")
        q = rounded(wide if rotation is None else rotate(wide, rotation), scheme, statistics)
    q.dtype, q.rotation = dtype, rotation
    return q


def _batches(inputs: Array | Iterable[Array]) -> Iterable[Array]:
    return inputs if isinstance(inputs, Iterable) and not hasattr(inputs, "shape") else [inputs]


@takes_foreign
def _count(statistics: Statistics, batch: Array, weight: Array, rotation: Rotation | None) -> None:
    """Check a batch of inputs, and add it to the statistics."""
    _backends.common_backend({"weight": weight, "inputs": batch})
    float_dtype(batch.dtype, "inputs")
    width = weight.shape[1]
    if batch.shape[-1:] != (width,):
        raise ValueError(
            f"inputs must have shape (..., {width}), as weight has {width} columns, got {batch.shape}"
        )
    matrix = gathered(batch).reshape(batch.size // max(width, 1), width)
    for start in range(0, len(matrix), _ROWS_AT_ONCE):
        rows = matrix[start : start + _ROWS_AT_ONCE]
        statistics.add(rows if rotation is None else rotate(rows, rotation))
