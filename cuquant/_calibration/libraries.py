"""Where the linear algebra of NumPy, CuPy and JAX differs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from .. import _backends
from .._spec import Array


@contextmanager
def linear_algebra_on(array: Array) -> Iterator[Any]:
    """Give the array's namespace, in which products then keep all of float32 on the array's device.

    A factorization that fails there raises `LinAlgError` or, in JAX, gives NaN.
    """
    backend = _backends.backend_of(array, "weight")
    if backend.xp is np:
        settings: Any = np.errstate(all="ignore")  # sums that are not finite are looked for afterwards
    elif backend.is_traced:
        from .._backends.xla.sharding import numpy_rules

        settings = numpy_rules()
    else:
        import cupyx

        _load_solver(backend.xp)
        settings = cupyx.errstate(linalg="raise")
    with backend.current(), settings:
        yield backend.xp


@cache
def _load_solver(cupy: Any) -> None:
    """CuPy loads cuBLAS and cuSOLVER on first use, which must not be after minutes of work."""
    one = cupy.ones((1, 1), np.float32)
    try:
        cupy.linalg.cholesky(one @ one)
    except (ImportError, RuntimeError) as error:
        extra = f"cuda{cupy.cuda.runtime.runtimeGetVersion() // 1000}-linalg"
        raise ImportError(
            f"calibrating on a GPU needs cuBLAS and cuSOLVER: pip install 'cuquant[{extra}]'"
        ) from error


def gathered(array: Array) -> Array:
    """Sums over an explicit mesh axis are ambiguous to JAX, so each device gets all of such an array."""
    if not _backends.backend_of(array, "array").is_traced:
        return array
    from .._backends.xla.sharding import replicated

    return replicated(array)


def is_known_not_finite(array: Array) -> bool:
    """Wait for an array, and look for NaN and infinity in it. One that JAX is tracing has no values yet."""
    jax = sys.modules.get("jax")
    is_finite = _backends.backend_of(array, "array").xp.isfinite(array).all()
    return not (jax and isinstance(is_finite, jax.core.Tracer)) and not is_finite
