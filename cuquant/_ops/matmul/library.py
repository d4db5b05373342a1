"""Plans a product by the platform's own library, for GPUs whose tensor cores our kernels cannot fill.

The library multiplies two plain matrices of one 16-bit dtype, so quantized operands are dequantized first.
"""

from math import prod

from ..._formats.dtypes import FLOAT32
from ..._formats.schemes import Scheme, element_of
from ..._launch import Gpu, LibraryProduct, Matrix, Plan
from ..._launch.views import View
from ..._spec import DType
from ..base import Buffers
from ..common import elementwise
from .arguments import Product, is_mappable
from .fusion import Fusion
from .operands import Operand, scratch_like

# The library pays once the arithmetic that it saves outlasts the traffic that it adds. A weight costs 5
# bytes: its code is read, and its value is written and read back. A B200 moves those in the time of 1400
# operations (8 TB/s, and 2250 TFLOPS). A row costs 2 operations for each weight, and as much as 8 if mma.sync
# runs at a quarter of that speed, so the two are level at 234 rows. The same holds for a's values and N.
LEAST_ROWS = 256


def wants_values(gpu: Gpu, a: Operand, b: Operand, buffers: Buffers, working: DType) -> bool:
    """Whether the library takes a product with no experts, once its operands are dequantized."""
    *b_batch, cols, depth = b.shape
    bias_batch = buffers["bias"].spec.shape[:-1] if "bias" in buffers else ()
    if prod(b_batch) * prod(bias_batch) != 1 or (_has_exact_sums(a.scheme) and _has_exact_sums(b.scheme)):
        return False
    return _pays(gpu, prod(a.shape[:-1]), cols, depth, working)


def takes(gpu: Gpu, product: Product) -> bool:
    """Whether many plain rows meet one plain matrix."""
    a, b, bias = product.a, product.b, product.bias
    if a.scales or b.scales or product.counts or product.ranges or b.picks:
        return False
    batches, rows, depth = a.view.shape
    is_one_matrix = all(side.view.shape[0] == 1 for side in (b, bias) if side)
    return is_one_matrix and _pays(gpu, batches * rows, b.rows, depth, a.view.dtype)


def fuses(fusion: Fusion) -> bool:
    """The library does nothing beside the product."""
    return fusion == Fusion()


def launch(plan: Plan, product: Product) -> None:
    """Add the library's product to the plan, with any copies that it needs before and after."""
    a, bias, out = product.a.view, product.bias, product.out
    # The library rounds only to its operands' dtype, and does not say whether a bias is added before that.
    sums_dtype = out.dtype if out.dtype == a.dtype and not bias else FLOAT32
    sums = out if _is_matrix(out, sums_dtype) else scratch_like(plan, out, sums_dtype)
    plan.multiply(
        LibraryProduct(
            a=_input(plan, a, a.dtype),
            b=_input(plan, product.b.view, a.dtype),
            bias=_input(plan, bias.view, FLOAT32) if bias else None,
            out=_matrix(sums),
        )
    )
    if sums is not out:
        elementwise.convert(plan, sums, out)


def _pays(gpu: Gpu, rows: int, cols: int, depth: int, dtype: DType) -> bool:
    return gpu.prefers_library and dtype.itemsize == 2 and depth > 0 and min(rows, cols) >= LEAST_ROWS


def _has_exact_sums(scheme: Scheme | None) -> bool:
    """Whether its codes are int8, with one scale for a whole row. Two such are summed in int32."""
    if scheme is None:
        return False
    element = element_of(scheme)
    return element.is_integer and element.per_byte == 1 and not (scheme.block and scheme.block[1])


def _is_matrix(view: View, dtype: DType) -> bool:
    """Whether it has this dtype, and aligned rows that are evenly spaced through all its batches."""
    batches, rows, _ = view.shape
    batch_stride, row_stride, _ = view.strides
    return view.dtype == dtype and is_mappable(view) and (batches == 1 or batch_stride == rows * row_stride)


def _input(plan: Plan, view: View, dtype: DType) -> Matrix:
    if _is_matrix(view, dtype):
        return _matrix(view)
    copy = scratch_like(plan, view, dtype)
    elementwise.convert(plan, view, copy)
    return _matrix(copy)


def _matrix(view: View) -> Matrix:
    batches, rows, cols = view.shape
    batch_stride, row_stride, _ = view.strides
    pitch = row_stride or batch_stride or cols  # an axis of length 1 has a stride of 0
    return Matrix(view.slot, view.dtype, batches * rows, cols, pitch)
