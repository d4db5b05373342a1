"""A progress bar, where tqdm is installed and there is a terminal or a notebook to show it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(total: int, unit: str = " values") -> Iterator[Callable[[int], object]]:
    """Gives a function to call with each count of units done. The bar is erased at the end."""
    try:
        from tqdm.auto import tqdm
    except ImportError:
        tqdm = None
    if tqdm is None:
        yield lambda done: None
        return
    with tqdm(total=total, unit=unit, unit_scale=True, leave=False, disable=None) as bar:
        yield bar.update
