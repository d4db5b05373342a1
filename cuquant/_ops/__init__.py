"""Each operation as a hashable value that joins its checks, its reference and its plan.

A back end needs nothing else, so it runs a new operation with no change.
"""

from .attention.attention import Attention
from .base import Computation, Operation, Partitioning, planned
from .cast.both_ways import BothWays
from .cast.cast import Cast
from .cast.dequantize import Dequantize
from .cast.fake_quantize import FakeQuantize
from .cast.feedback import Feedback
from .cast.quantize import Quantize
from .cast.rms_norm import RmsNorm
from .cast.write_plain_rows import WritePlainRows
from .cast.write_rows import WriteRows
from .common.elementwise import CEIL_TO_POW2, COPY
from .hadamard.transform import Hadamard
from .matmul.product import Matmul

__all__ = [
    "CEIL_TO_POW2",
    "COPY",
    "Attention",
    "BothWays",
    "Cast",
    "Computation",
    "Dequantize",
    "FakeQuantize",
    "Feedback",
    "Hadamard",
    "Matmul",
    "Operation",
    "Partitioning",
    "Quantize",
    "RmsNorm",
    "WritePlainRows",
    "WriteRows",
    "planned",
]
