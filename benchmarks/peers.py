"""The same operations in the peers that are installed, on bfloat16.

A peer takes a case and our arguments. It returns the top of its first result and its time, or None.
"""

import os
from functools import cache, partial
from importlib.util import find_spec

import cupy

from cuquant import hadamard_matrix
from cuquant._formats.matrices import Transform, order_of

from . import jax_calls, sglang_kernels, timing
from .cases import GIVEN_SCALE, arrays_of

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

CHECKED_ROWS = 256


def _tiles(x, block):
    """Axes 1 and 3 run over a block."""
    rows, cols = (side or n for side, n in zip(block or (None, None), x.shape, strict=True))
    return x.reshape(x.shape[0] // rows, rows, x.shape[1] // cols, cols)


def tensor(array):
    """A CuPy array as a torch tensor, with no copy."""
    import torch

    return torch.from_dlpack(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def graph_seconds(function, arguments, timer=timing.replay_seconds):
    import torch

    graph = torch.cuda.CUDAGraph()
    timing.release(torch.cuda.empty_cache)
    with torch.cuda.stream(torch.cuda.Stream()):
        # XLA polls its streams from a thread. In the default mode that breaks the capture and the stream.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            results = [function(*inputs) for inputs in arguments]
        finally:
            graph.capture_end()
    return timer(graph.replay, len(results), cupy.cuda.Stream.null)


def _time_torch(function, arguments):
    tensors = [[tensor(array) for array in arrays_of(argument)] for argument in arguments]
    first = cupy.from_dlpack(function(*tensors[0])[0][:CHECKED_ROWS].float().contiguous())
    return first, graph_seconds(function, tensors)


@cache
def sglang_modules():
    import tvm_ffi

    libraries = sglang_kernels.build_all(int(cupy.cuda.Device().compute_capability))
    return {key: tvm_ffi.load_module(path) for key, path in libraries.items()}


def _signed(arguments, block):
    """The peers have no signs, and get them for free."""
    flips = Transform(order_of(block), block, False, 0).flips()
    signs = cupy.asarray(1 - 2 * flips.astype("float32")).astype(arguments[0].dtype)
    return [(x.reshape(-1, block) * signs).reshape(x.shape) for x in arguments]


def _sglang_transform(x, order, block):
    import torch

    y, run = torch.empty_like(x), f"run{(block // order).bit_length() - 1}"
    getattr(sglang_modules()["hadamard", order], run)(x.view(-1, block), y.view(-1, block), block**-0.5)
    return y


def _sglang_fused(block, arguments):
    import torch

    def two_kernels(x):
        codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
        scales = torch.empty(len(x), x.shape[1] // 128, device=x.device)
        sglang_modules()["quantize", (1, 128)].run(
            _sglang_transform(x, order_of(block), block), codes, scales
        )
        return codes, scales

    return _time_torch(two_kernels, _signed(arguments, block))


def sglang(case, arguments):
    import torch

    if case.key[0] == "fused" and order_of(case.key[1]) <= 28:
        return _sglang_fused(case.key[1], arguments)
    if (module := sglang_modules().get(case.key[:2])) is None:
        return None

    def transform(x):
        return (_sglang_transform(x, case.key[1], case.width),)

    def cast(x):
        codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
        if case.key[1] is None:
            module.run(x.view(-1), codes.view(-1), scales := torch.zeros(1, device=x.device))
        else:
            module.run(x, codes, scales := torch.empty(_tiles(x, case.key[1]).shape[::2], device=x.device))
        return codes, scales

    def groups(x):
        codes, scales = (
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in ours
        )
        module.run(x, codes, scales)
        return codes, scales

    ours = [tensor(array) for array in arrays_of(case.call(arguments[0]))]
    return _time_torch({"hadamard": transform, "quantize": cast, "groups": groups}[case.key[0]], arguments)


def dense_product(case, arguments):
    """cuBLAS multiplies by H_K. Sylvester's factor is a second product or, where that is slower, SGLang's."""
    if case.key[0] != "rotate" or (order := order_of(block := case.key[1])) <= 28:
        return None
    inner = block // order
    top, low = (tensor(cupy.asarray(hadamard_matrix(n).astype(arguments[0].dtype))) for n in (order, inner))

    def rotate(x):
        y = top @ x.view(-1, order, inner)
        return ((y @ low if inner <= 256 else _sglang_transform(y, 1, inner)).view(x.shape),)

    first, time = _time_torch(rotate, _signed(arguments, block))
    return first * (block if inner <= 256 else order) ** -0.5, time


def _torchao_microscaling(name, arguments):
    import torch
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

    given = torch.tensor(GIVEN_SCALE, device="cuda")
    cast = {
        "MXFP8": partial(to_mx, elem_dtype=torch.float8_e4m3fn, block_size=32),
        "MXFP4": partial(to_mx, elem_dtype=torch.float4_e2m1fn_x2, block_size=32),
        "NVFP4": lambda x: nvfp4_quantize(x, 16, x.abs().max().float() / 2688),
        "NVFP4, given scale": lambda x: nvfp4_quantize(x, 16, given),
    }[name]
    torch.compiler.reset()
    return _time_torch(torch.compile(lambda x: cast(x)[::-1], dynamic=False), arguments)


def torchao(case, arguments):
    if case.key[0] == "microscaling" and len(arguments[0]) >= 1024:
        return _torchao_microscaling(case.key[1], arguments)
    names = {(1, 128): "act_quant_lhs", (128, 1): "act_quant_rhs", (128, 128): "weight_quant_rhs"}
    if case.key[0] != "quantize" or case.key[1] not in names or len(arguments[0]) % 128:
        return None
    from torchao.prototype.blockwise_fp8_training import kernels

    return _time_torch(getattr(kernels, f"triton_fp8_blockwise_{names[case.key[1]]}"), arguments)


def torch_compile(case, arguments):
    if case.key[0] not in ("quantize", "dequantize") or arguments[0].shape[0] % 128:
        return None
    import torch

    block = case.key[1]

    def quantize(x):
        tiles = _tiles(x, block).float()
        scales = tiles.abs().amax((1, 3), keepdim=True).clamp(1e-4) / 448
        return (tiles * (1 / scales)).to(torch.float8_e4m3fn).view(x.shape), scales

    def dequantize(codes, scales):
        tiles = _tiles(codes, block).float()
        return ((tiles * scales.view(tiles.shape[0], 1, -1, 1)).bfloat16().view(codes.shape),)

    torch.compiler.reset()
    return _time_torch(
        torch.compile(quantize if case.key[0] == "quantize" else dequantize, dynamic=False), arguments
    )


def jax_jit(case, arguments):
    # Timed from the host, which is fair to large arrays only.
    if case.key[0] != "quantize" or arguments[0].size < timing.LARGE // 2:
        return None
    import jax
    import jax.numpy as jnp

    @jax.jit
    def quantize(x):
        tiles = _tiles(x, case.key[1]).astype(jnp.float32)
        scales = jnp.maximum(abs(tiles).max((1, 3), keepdims=True), 1e-4) / 448
        return (tiles * (1 / scales)).astype(jnp.float8_e4m3fn).reshape(x.shape), scales

    x = jax_calls.to_jax(arguments[0])
    return cupy.from_dlpack(quantize(x)[0][:CHECKED_ROWS].astype(jnp.float32)), jax_calls.seconds(quantize, x)


_NEEDS = {
    "SGLang": (sglang, ["torch", "sglang", "tvm_ffi"]),
    "torchao": (torchao, ["torch", "torchao"]),
    "torch.compile": (torch_compile, ["torch"]),
    "dense product": (dense_product, ["torch", "sglang", "tvm_ffi"]),
    "jax.jit": (jax_jit, ["jax"]),
}


def installed():
    return {name: peer for name, (peer, packages) in _NEEDS.items() if all(map(find_spec, packages))}
