"""What a user asks of a conversion."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._calibration.rounding import checked_scheme
from .._checks import check_choice
from .._formats.schemes import Scheme, factors_of
from . import formats
from .loaders import LOADERS


class Options(NamedTuple):
    scheme: str | Scheme = "fp8_block"  # "int4" and "uint4" leave the group size open
    skip: Sequence[str] = ()
    include: Sequence[str] = ()
    search: bool = False
    requantize: bool = False
    revision: str | None = None
    loader: str | None = None  # the only one that must read the model rightly
    calibration: Any = None  # as `convert` takes it
    rotate: bool = False

    def check(self) -> None:
        writer = formats.writer_for(self.scheme)
        if self.search:
            if writer is None:
                raise ValueError("search=True needs a 4-bit scheme, got 'bfloat16'")
            factors_of(writer.scheme)
        if self.calibration is not None:
            if writer is None:
                raise ValueError("calibration needs a scheme that rounds, got 'bfloat16'")
            checked_scheme(self.scheme)
        if not isinstance(self.rotate, bool):
            raise TypeError(f"rotate must be True or False, got {self.rotate!r}")
        if self.loader is not None:
            check_choice("loader", self.loader, LOADERS)
