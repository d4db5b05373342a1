"""Rounding of sizes."""


def ceil_div(x: int, y: int) -> int:
    """Divide integers, rounding up.

    Examples
    --------
    >>> cuquant.ceil_div(300, 128)
    3
    """
    return x // y + (x % y != 0)  # no negation or sum, which would wrap NumPy's integers


def align(x: int, y: int) -> int:
    """Round `x` up to a multiple of `y`.

    Examples
    --------
    >>> cuquant.align(300, 128)
    384
    """
    return ceil_div(x, y) * y


def ceil_pow2(n: int) -> int:
    """The smallest power of two that is at least `n`, and at least 1."""
    return 1 << max(n - 1, 0).bit_length()


def floor_pow2(n: int) -> int:
    """The largest power of two that is at most `n`, which must be positive."""
    return 1 << floor_log2(n)


def floor_log2(n: int) -> int:
    return n.bit_length() - 1


def clamp(n: int, low: int, high: int) -> int:
    return max(low, min(n, high))
