"""A cache as kernels/attention/cache.cuh reads it, whatever its scheme, layout and strides."""

from math import gcd
from typing import Any

from ..._formats.dtypes import BFLOAT16, FLOAT16
from ..._formats.schemes import element_of, scales_shape
from ..._integers import align
from ..._launch import Buffer, Part, Plan, fast_divmod, reads
from ..._launch.views import View, aligned_to_dtype
from ..._spec import VECTOR_BYTES, DType, Spec
from ..base import Buffers
from ..cast.dequantize import Dequantize
from ..cast.options import TENSOR_SCALE, ZERO_POINTS
from ..common import blocks

ROW_LANES = 4
_LEAST_RUN = 8  # columns


class Cache:
    """The arrays of the keys or the values, by the names of any `reader`, which are of rank 4."""

    def __init__(self, plan: Plan, arrays: Buffers, reader: Dequantize | None) -> None:
        self.arrays = {name: aligned_to_dtype(plan, buffer) for name, buffer in arrays.items()}
        self.reader, self.codes = reader, self.arrays["codes"]
        self.pages, self.page_size, self.heads, stored_width = self.codes.spec.shape
        dtype, per_byte = self.codes.spec.dtype, element_of(reader.scheme).per_byte if reader else 1
        self.element: DType = element_of(reader.scheme).type if reader else dtype
        self.width, self.bits = stored_width * per_byte, 8 * dtype.itemsize // per_byte
        # What the tensor cores get.
        self.value = BFLOAT16 if dtype == BFLOAT16 and plan.gpu.arch >= 80 else FLOAT16
        # A lane's share of a row, and its runs, which lie wholly inside the row or outside.
        self.lane_cols = align(self.width, ROW_LANES * _LEAST_RUN) // ROW_LANES
        self.run = gcd(self.lane_cols, self.width, max(8 * VECTOR_BYTES // self.bits, _LEAST_RUN))

    @property
    def row_bytes(self) -> int:
        return self.width * self.bits // 8

    @property
    def part(self) -> Part:
        codes = self.codes.spec
        *_, head_stride, col_stride = _strides(codes)
        config = {
            "Element": self.element,
            "Value": self.value,
            "WIDTH": self.width,
            "RUN": self.run,
            "ACCESS": access(codes, self.run * self.bits // 8),
            "Scale": "float32",
            "BLOCK_WIDTH": self.width,
            "SCALE_RUN": 1,
        }
        arguments = {
            "codes": reads(self.codes.slot),
            "head_stride": head_stride,
            "col_stride": col_stride,
            "code_slots": _slot_strides(codes),
            **dict.fromkeys(["scales", "scale_slots", "zero_point_slots", "tensor_scale_slots"]),
        }
        scales = self._scales(self.reader) if self.reader else Part({}, {})
        return Part({**config, **scales.config}, {**arguments, **scales.arguments})

    def _scales(self, reader: Dequantize) -> Part:
        """What a quantized cache adds to `part`."""
        block, layout = reader.scheme.block, reader.layout
        block_heads, block_width = block or (None, None)
        scales = _of_rank_4(blocks.foldable(self.arrays["scales"], layout))
        scale_type = layout.scale_type or scales.spec.dtype
        arguments: dict[str, Any] = {
            "block_heads": fast_divmod(block_heads or self.heads),
            "scale_slots": _slot_strides(scales.spec),
        }
        zero_points = tensor_scale = None
        if ZERO_POINTS in self.arrays:
            zero_points = _of_rank_4(self.arrays[ZERO_POINTS])
            arguments["zero_point_slots"] = _slot_strides(zero_points.spec)
        if stored := self.arrays.get(TENSOR_SCALE.name):
            spec = stored.spec if reader.scale_per_matrix else Spec((1, 1), (0, 0), stored.spec.dtype)
            arguments["tensor_scale_slots"] = _slot_strides(spec)
            tensor_scale = {"data": reads(stored.slot)}
        values = 1, self.heads, self.width
        in_slot = blocks.Scales(
            _first_slot(scales), values, block, layout, zero_points and _first_slot(zero_points)
        )
        arguments["scales"] = in_slot.reader(tensor_scale)

        block_width = min(block_width or self.width, self.width)
        has_pairs = (
            block_width < self.run and scale_type.itemsize <= 2 and scales_shape(values, block)[2] % 2 == 0
        )
        is_pair_aligned = layout.scale_type is not None or scales.spec.has_aligned_lines(
            2 * scale_type.itemsize
        )
        scale_run = 2 if has_pairs and is_pair_aligned else 1
        return Part({"Scale": scale_type, "BLOCK_WIDTH": block_width, "SCALE_RUN": scale_run}, arguments)


def access(spec: Spec, run_bytes: int) -> str:
    """The `Access` by which a kernel moves runs of so many bytes along the last axis."""
    is_aligned = spec.dtype.itemsize <= 4 and spec.has_aligned_lines(min(run_bytes, VECTOR_BYTES))
    return "Access::Aligned" if is_aligned else "Access::Strided"


def _strides(spec: Spec) -> list[int]:
    """In elements. That of an axis of length 1 means nothing, and counts as 0."""
    return [
        stride // spec.dtype.itemsize if n > 1 else 0
        for n, stride in zip(spec.shape, spec.strides, strict=True)
    ]


def _slot_strides(spec: Spec) -> Part:
    page, row = spec.strides[:2]
    is_narrow = all(0 <= stride < 2**32 for stride in (page, row))
    return Part(
        {"Stride": "u32" if is_narrow else "i64", "BROADCAST": page == row == 0}, {"page": page, "row": row}
    )


def _of_rank_4(buffer: Buffer) -> Buffer:
    return buffer._replace(spec=buffer.spec.with_rank(4))


def _first_slot(buffer: Buffer) -> View:
    spec = buffer.spec
    return View(buffer.slot, spec.dtype, (1, *spec.shape[2:]), (0, *_strides(spec)[2:]), spec.misalignment, 1)
