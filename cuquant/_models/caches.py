"""The form of the KV cache."""

from typing import Any, NamedTuple

from .._api.layers import parts_of
from .._api.zeros import zeros
from .._formats.rotations import Rotation
from .._formats.schemes import Scheme, as_scheme, element_of
from .._spec import DType, Shape
from .config import Config
from .layers import Attention, LayerCache, Tensor
from .schemes import bytes_of

# Keys have a few large channels, which would take all the range of 4 bits unless they were spread.
_FOUR_BIT_ROTATION = Rotation("auto", seed=0)


class CacheFormat(NamedTuple):
    head_width: int
    dtype: DType
    scheme: Scheme | None = None

    @property
    def rotation(self) -> Rotation | None:
        return _FOUR_BIT_ROTATION if self.scheme and element_of(self.scheme).per_byte == 2 else None

    def empty(self, block: Attention, batch: int, capacity: int, xp: Any) -> LayerCache:
        """It has the heads that the block has, which in a shard are not all."""
        qkv_rows, query_rows = (
            sum(part.weight.shape[0] for part in parts_of(block.qkv)),
            block.out.weight.shape[1],
        )
        shape = batch, capacity, (qkv_rows - query_rows) // (2 * self.head_width), self.head_width
        return self._zeros(shape, xp), self._zeros(shape, xp)

    def _zeros(self, shape: Shape, xp: Any) -> Tensor:
        if self.scheme is None:
            return xp.zeros(shape, self.dtype)
        return zeros(shape, self.scheme, dtype=self.dtype, rotation=self.rotation, namespace=xp)

    def bytes_for(self, config: Config, tokens: int) -> int:
        return (
            2 * config.layers * bytes_of((tokens, config.kv_heads, self.head_width), self.scheme, self.dtype)
        )


def cache_format(config: Config, scheme: str | Scheme | None, dtype: DType) -> CacheFormat:
    if scheme is None:
        return CacheFormat(config.head_width, dtype)
    checked = as_scheme(scheme)
    if checked.block and checked.block[0] != 1:
        raise ValueError(
            f"cache must be a scheme whose blocks are one row high, such as 'fp8_row', got {scheme!r}"
        )
    return CacheFormat(config.head_width, dtype, checked)
