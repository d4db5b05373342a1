"""Runs one layer's blocks on whole windows of tokens, with `Model`'s own functions."""

from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._api.layers import Linear, RmsNorm, linear
from .._api.norm import rms_norm
from .._backends import backend_of
from .._models.caches import CacheFormat
from .._models.config import Config
from .._models.layers import Attention, Layer, attend, mlp_block
from .._spec import Array, DType

Record = TypeVar("Record")


class Runner(NamedTuple):
    """A stream is ``(windows, tokens, hidden)``, and has `dtype`, as the weights must."""

    config: Config
    xp: Any
    dtype: DType
    frequencies: Array

    def normed(self, stream: Array, weight: Array) -> Array:
        return rms_norm(stream, weight, eps=self.config.eps)

    def norm(self, weight: Array) -> RmsNorm:
        return RmsNorm(weight, self.config.eps)

    def attended(self, block: Attention, stream: Array, index: int) -> Array:
        """The input of the output layer, in the layer that has this index."""
        config, (windows, tokens, _) = self.config, stream.shape
        cache = CacheFormat(config.head_width, self.dtype).empty(block, windows, tokens, self.xp)
        lengths = self.xp.full(windows, tokens, np.int32)
        qkv = linear(stream, block.qkv, norm=self.norm(block.norm))
        return attend(config, block, qkv, cache, lengths, self.frequencies, config.windows[index])[0]

    def after_attention(self, block: Attention, stream: Array, index: int) -> Array:
        return linear(self.attended(block, stream, index), block.out, residual=stream)

    def after_layer(self, layer: Layer, stream: Array, index: int) -> Array:
        return mlp_block(self.config, layer.mlp, self.after_attention(layer.attention, stream, index))

    def ready(self, record: Record) -> Record:
        """Give a layer, or a part of one, the streams' dtype, and wait for it: kernels read weights early."""
        cast: Record = self._cast(record)
        backend_of(self.frequencies, "frequencies").await_writes()
        return cast

    def with_weight(self, layer: Any, weight: Array) -> Linear:
        """`layer` is a `Linear`: plain parts are always joined."""
        return self.ready(Linear(weight, layer.bias))

    def _cast(self, record: Any) -> Any:
        if isinstance(record, tuple):
            return type(record)(*map(self._cast, record))
        return None if record is None else record.astype(self.dtype, copy=False)
