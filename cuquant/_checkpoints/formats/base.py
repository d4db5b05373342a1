"""What a checkpoint format must say, to be read and to be written."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..._api.quantized import Quantized
from ..._formats.schemes import Block, Scheme
from ..._spec import Array, Shape
from ..._storage.files import DTYPES, Entry, Stored
from ..errors import ModelError
from ..model import Model

FLOATS = "F32", "BF16", "F16"


class Scaling(NamedTuple):
    """All of a weight but its codes. Blocks are the file's, and need not be those of any `Scheme`."""

    element: str
    block: Block
    scales: Array
    zero_points: Array | None = None  # shaped as the scales
    tensor_scale: Array | None = None
    groups: np.ndarray[Any, Any] | None = None  # each column's, where the file lists them
    column_factors: Array | None = None  # float32, where the layer scales its inputs before the product


class Weight(NamedTuple):
    """A quantized weight, known from the headers alone. Its functions read into a given namespace."""

    shape: Shape  # (..., out, in)
    scaling: Callable[[Any], Scaling]
    # So much of the first axis at a time, as a `Quantized` holds them. But int4 counts from -8, as files do.
    codes: Callable[[Any, int], Iterator[Array]]
    transposed: bool = False  # in the unquantized model

    @property
    def model_shape(self) -> Shape:
        *batches, rows, cols = self.shape
        return (*batches, cols, rows) if self.transposed else self.shape


class Part(NamedTuple):
    """A tensor whose dtype and shape have been checked."""

    model: Model
    name: str
    dtype: str
    shape: Shape

    def read(self, xp: Any = np, dtype: Any = None) -> Array:
        return self.model.read(self.name, xp, dtype)

    def slabs(self, xp: Any, step: int, dtype: Any = None) -> Iterator[Array]:
        return self.model.slabs(self.name, xp, step, dtype)

    def refuse(self, problem: str) -> ModelError:
        return self.model.refuse(self.name, problem)


class Parts:
    """Hands out the tensors of one weight, and notes which it did."""

    def __init__(self, model: Model, codes: str) -> None:
        self.model = model
        self.codes = codes  # the name of the tensor that holds them
        self.taken: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.model.tensors

    def take(self, name: str, dtypes: Collection[str], *shapes: tuple[int | None, ...]) -> Part:
        """Require a tensor in one of the `shapes`, in which None is any length but 0."""
        if name not in self:
            raise self.refuse(f"needs {name}, which is missing")
        stored = self.model.tensors[name]
        part = Part(self.model, name, stored.dtype, stored.shape)
        if stored.dtype not in dtypes:
            raise part.refuse(f"must be {' or '.join(dtypes)}, got {stored.dtype}")
        if not any(_fits(stored.shape, shape) for shape in shapes):
            raise part.refuse(f"must have shape {str(shapes[0]).replace('None', 'n')}, got {stored.shape}")
        self.taken.add(name)
        return part

    def optional(self, name: str, dtypes: Collection[str], *shapes: Shape) -> Part | None:
        return self.take(name, dtypes, *shapes) if name in self else None

    def first_present(self, *names: str) -> str:
        """Choose among the names that tools give one part."""
        for name in names:
            if name in self:
                return name
        raise self.refuse(f"needs {' or '.join(names)}, which is missing")

    def refuse(self, problem: str) -> ModelError:
        return self.model.refuse(self.codes, problem)


def _fits(shape: Shape, pattern: tuple[int | None, ...]) -> bool:
    pairs = zip(shape, pattern, strict=False)
    return len(shape) == len(pattern) and all(n > 0 and wanted in (None, n) for n, wanted in pairs)


class Variant(Protocol):
    """One way in which a config says that some of its layers are stored."""

    @property
    def block(self) -> Block: ...

    def weight(self, name: str, parts: Parts) -> Weight:
        """Take the tensors of a weight, or raise a `ModelError` if they are not of this variant."""


class Format(NamedTuple):
    # For a tensor that holds codes, the weight's name in the unquantized model.
    owner: Callable[[str, Stored], str | None]
    variants: Sequence[Variant]
    # Whether codes are (in, out) even for layers that the unquantized model does not store as (out, in).
    is_by_inputs: bool = False
    method: str = ""
    unknown_keys: Sequence[str] = ()  # each with its file


class Writer(Protocol):
    @property
    def scheme(self) -> Scheme: ...

    @property
    def multiples(self) -> tuple[int, int]:
        """What must divide a weight's rows and its columns."""

    def entries(self, name: str, shape: Shape) -> dict[str, Entry]:
        """Describe the tensors that a weight becomes."""

    def pieces(self, name: str, q: Quantized, shape: Shape, is_first: bool) -> dict[str, Array]:
        """Give what some of its rows, on the host, add to those tensors."""

    def settings(self, modules_left: list[str], converted: Collection[str]) -> dict[str, Any]:
        """Make the `quantization_config`, from the modules that are left and those that convert."""


def groups_of(part: Part | None, count: int) -> np.ndarray[Any, Any] | None:
    """Read each column's group. compressed-tensors writes -1 for the usual order."""
    if part is None:
        return None
    groups = part.read()
    if (groups == -1).all():
        return None
    if groups.min() < 0 or groups.max() >= count:
        raise part.refuse(f"must name groups from 0 to {count - 1}, got {groups.min()} to {groups.max()}")
    return np.asarray(groups)


def entry(dtype: str, *shape: int) -> Entry:
    return Entry(dtype, shape, math.prod(shape) * DTYPES[dtype].itemsize)
