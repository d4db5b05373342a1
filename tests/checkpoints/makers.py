"""Quantized checkpoints, made element by element from random codes, with the values that they stand for."""

import json
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

import cuquant

MODULE = "model.layers.0.mlp.down_proj"
WEIGHT = f"{MODULE}.weight"
STACK = "model.layers.0.mlp.experts.down_proj"
BF16, E4M3, E8M0 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
ROWS, COLS = 520, 384  # three slabs of the least height, the last with a partial block


class Made(NamedTuple):
    settings: dict
    tensors: dict
    values: np.ndarray  # float64
    name: str = WEIGHT

    def declaring(self, **settings):
        return self._replace(settings=self.settings | settings)

    def adding(self, tensors):
        return self._replace(tensors=self.tensors | tensors)

    def save(self, folder="m", dtype="bfloat16", **config):
        """Every tensor has a shard of its own."""
        Path(folder).mkdir()
        tensors = self.tensors | {"model.norm.weight": np.ones(4, BF16)}
        shard_of = {name: f"part{i}.safetensors" for i, name in enumerate(tensors)}
        for name, shard in shard_of.items():
            cuquant.save(Path(folder, shard), {name: tensors[name]})
        Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
        config |= {"dtype": dtype} | ({"quantization_config": self.settings} if self.settings else {})
        Path(folder, "config.json").write_text(json.dumps(config))
        return self


def integers(low, high, shape, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape)


def scales_for(block, dtype, shape=(ROWS, COLS)):
    """And each element's."""
    sides = [side or n for side, n in zip(block, shape[-2:], strict=True)]
    counts = [-(-n // side) for side, n in zip(sides, shape[-2:], strict=True)]
    scales = (integers(1, 200, (*shape[:-2], *counts), 1) / 1024).astype(dtype)
    return scales, spread(scales, sides, shape)


def spread(array, sides, shape=(ROWS, COLS)):
    each = array.astype(np.float64).repeat(sides[0], -2).repeat(sides[1], -1)
    return each[..., : shape[-2], : shape[-1]]


def words(numbers, bits=4, order=None):
    """Along the last axis."""
    count = 32 // bits
    padded = np.pad(numbers, [(0, 0), (0, -numbers.shape[1] % count)]).reshape(len(numbers), -1, count)
    return (
        (padded[..., order or slice(None)] << bits * np.arange(count))
        .sum(-1)
        .astype(np.uint32)
        .view(np.int32)
    )


def fp4(shape=(ROWS, COLS)):
    codes = integers(0, 16, shape)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).astype(np.uint8), FP4[codes]


def eight_bits(settings, suffix, block, dtype=np.float32, scale_shape=None, element=E4M3, shape=(ROWS, COLS)):
    codes, (scales, each) = integers(-128, 128, shape).astype(element), scales_for(block, dtype, shape)
    stored = scales if scale_shape is None else scales.reshape(scale_shape)
    return Made(settings, {WEIGHT: codes, WEIGHT + suffix: stored}, codes.astype(np.float64) * each)


def block_fp8(block=(128, 128), **options):
    return eight_bits(
        {"quant_method": "fp8", "weight_block_size": list(block)}, "_scale_inv", block, **options
    )


def compressed(kind, bits, strategy, **weights):
    weights |= {"type": kind, "num_bits": bits, "strategy": strategy}
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"g": {"targets": ["Linear"], "weights": weights}},
    }


def compressed_integers(bits=4, group=128, zeros=None, reordered=False, cols=COLS):
    """`zeros` is "packed" or "bytes"."""
    shape, half, sides = (ROWS, cols), 1 << bits - 1, (1, group or cols)
    codes, (scales, each) = integers(0, 2 * half, shape), scales_for((1, group), BF16, shape)
    points = integers(0, 2 * half, scales.shape, 2) if zeros else np.full(scales.shape, half)
    order = np.random.default_rng(3).permutation(cols) if reordered else np.arange(cols)
    parts = {"packed": words(codes, bits), "scale": scales, "shape": np.array(shape)}
    if zeros:
        parts["zero_point"] = (
            words(points.T, bits).T if zeros == "packed" else (points - half).astype(np.int8)
        )
    if reordered:
        parts["g_idx"] = (order // group).astype(np.int32)
    settings = compressed("int", bits, "group" if group else "channel", group_size=group, symmetric=not zeros)
    values = (codes - spread(points, sides, shape)[:, order]) * each[:, order]
    return Made(settings, {f"{WEIGHT}_{part}": array for part, array in parts.items()}, values)


def nvfp4(modelopt):
    (codes, values), (scales, each) = fp4(), scales_for((1, 16), E4M3)
    tensors = {f"{WEIGHT}_scale": scales, f"{MODULE}.input_scale": np.float32([3])}
    if modelopt:
        tensors |= {WEIGHT: codes, f"{WEIGHT}_scale_2": np.array(0.125, np.float32)}
        return Made({"quant_method": "modelopt", "quant_algo": "NVFP4"}, tensors, values * each / 8)
    tensors |= {f"{WEIGHT}_packed": codes, f"{WEIGHT}_global_scale": np.float32([8])}
    return Made(compressed("float", 4, "tensor_group", group_size=16), tensors, values * each / 8)


def mxfp4(shape):
    (codes, values), exponents = fp4(shape), integers(120, 130, (*shape[:-1], shape[-1] // 32), 1)
    values, scales = values * 2.0 ** (exponents - 127).repeat(32, -1), exponents.astype(np.uint8)
    if len(shape) == 2:
        tensors = {f"{WEIGHT}_packed": codes, f"{WEIGHT}_scale": scales}
        return Made(compressed("float", 4, "group", group_size=32), tensors, values)
    tensors = {f"{STACK}_blocks": codes.reshape(*scales.shape, 16), f"{STACK}_scales": scales}
    return Made({"quant_method": "mxfp4"}, tensors, values.mT, STACK)


def gptq(group=128, symmetric=False, version="gptq", reordered=False, bits=4, stored_zero=None):
    """`stored_zero` fills a symmetric layer's qzeros, whatever the version."""
    size, ones = COLS if group == -1 else group, words(np.ones((1, 8), int), bits)[0, 0]
    codes, (scales, each) = integers(0, 1 << bits, (ROWS, COLS)), scales_for((1, size), np.float16)
    points = np.full(scales.shape, 1 << bits - 1) if symmetric else integers(0, 1 << bits, scales.shape, 2)
    order = np.random.default_rng(3).permutation(COLS) if reordered else np.arange(COLS)
    zeros = words(points.T, bits) - ones * np.int32(version == "gptq")
    if stored_zero is not None:
        zeros = words(np.full(points.T.shape, stored_zero), bits)
    parts = {"qweight": words(codes, bits).T, "qzeros": zeros, "scales": scales.T}
    parts["g_idx"] = np.int32(order // size)
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "checkpoint_format": version}
    settings |= {"desc_act": reordered, "sym": symmetric}
    values = (codes - spread(points, (1, size))[:, order]) * each[:, order]
    return Made(settings, {f"{MODULE}.{k}": v for k, v in parts.items()}, values)


def awq(group=128, order=(0, 2, 4, 6, 1, 3, 5, 7), zero_points=(0, 16), signed=False):
    """Signed codes are in two's complement, and so are their `zero_points`."""
    codes, (scales, each) = integers(0, 16, (ROWS, COLS)) - 8 * signed, scales_for((1, group), np.float16)
    points = integers(*zero_points, scales.shape, 2)
    parts = {"qweight": words(codes.T & 15, 4, order), "qzeros": words(points.T & 15, 4, order)}
    parts["scales"] = scales.T
    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}
    values = (codes - spread(points, (1, group))) * each
    return Made(settings, {f"{MODULE}.{k}": v for k, v in parts.items()}, values)


def auto_round(made, packing):
    settings = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": False}
    return made._replace(settings=settings | {"packing_format": packing, "data_type": "int"})


def dividing_fp8(method, block, scale_shape=None):
    """GPTQModel's. The scales are powers of two, whose reciprocals are exact."""
    codes, (like, _) = integers(-128, 128, (ROWS, COLS)).astype(E4M3), scales_for(block, np.float32)
    divisors = np.float32(2.0 ** integers(3, 12, like.shape))
    sides = [side or n for side, n in zip(block, codes.shape, strict=True)]
    settings = {"quant_method": "fp8", "weight_scale_method": method, "weight_scale_semantics": "inverse"}
    settings |= {"weight_block_size": list(block)} if method == "block" else {}
    stored = divisors if scale_shape is None else divisors.reshape(scale_shape)
    values = codes.astype(np.float64) / spread(divisors, sides)
    return Made(settings, {WEIGHT: codes, f"{WEIGHT}_scale_inv": stored}, values)


def deepseek_v4(part):
    if part == "attention":
        made = block_fp8(dtype=E8M0)
        codes, scales = made.tensors.values()
        return made._replace(tensors={WEIGHT: codes, f"{MODULE}.scale": scales})
    made, module = mxfp4((ROWS, COLS)), "layers.0.ffn.experts.0.w1"
    codes, scales = made.tensors.values()
    tensors = {f"{module}.weight": codes.view(np.int8), f"{module}.scale": scales.view(E8M0)}
    return Made(block_fp8().settings | {"scale_fmt": "ue8m0"}, tensors, made.values, f"{module}.weight")


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


def swapped_nibbles():
    made = nvfp4(modelopt=True).declaring(swap_weight_nibbles=True)
    low, high = made.tensors[WEIGHT] % 16, made.tensors[WEIGHT] // 16
    return made._replace(tensors=made.tensors | {WEIGHT: 16 * low + high})


def llama4_stack(algorithm, tensor_scale=0.125):
    """As ModelOpt stores it, and as the model has it: (experts, in, out)."""
    shape = 3, 40, 96
    if algorithm == "NVFP4":
        (codes, values), (scales, each) = fp4(shape), scales_for((1, 16), E4M3, shape)
        whole = np.array(tensor_scale, np.float32)
        parts = {"_weight_scale": scales.mT, "_weight_scale_2": whole}
        values = values * each * whole[..., None, None]
    else:
        codes = integers(-128, 128, shape).astype(E4M3)
        scales = np.array(0.25, np.float32) if algorithm == "FP8" else scales_for(ROW, "f4", shape)[0][..., 0]
        parts, values = {"_weight_scale": scales}, codes.astype(np.float64) * scales[..., None]
    parts = {"": codes.mT, **parts, "_input_scale": np.array(3, np.float32)}
    return Made(modelopt(algorithm), {STACK + suffix: x for suffix, x in parts.items()}, values.mT, STACK)


def with_scaled_inputs(made, name, divides=False):
    factors = 2.0 ** integers(-3, 4, COLS)
    tensors = made.tensors | {name: factors.astype(np.float16)}
    return made._replace(tensors=tensors, values=made.values * factors ** (-1 if divides else 1))


WHOLE, ROW = (None, None), (1, None)
# For each: how it is made, and the scheme that it loads as.
HELD = {
    "block FP8": (block_fp8, "fp8_block"),
    "block FP8, other blocks": (lambda: block_fp8((48, 96), dtype=BF16), cuquant.Scheme(block=(16, 32))),
    "block FP8, exponents": (lambda: block_fp8(dtype=E8M0), "fp8_block"),
    "block FP8, experts": (lambda: block_fp8(shape=(3, 130, 200)), "fp8_block"),
    "DeepSeek V4, attention": (lambda: deepseek_v4("attention"), "fp8_block"),
    "DeepSeek V4, experts": (lambda: deepseek_v4("experts"), "mxfp4"),
    "GPTQModel FP8 by tensor": (lambda: dividing_fp8("tensor", WHOLE, ()), "fp8_tensor"),
    "GPTQModel FP8 by row": (lambda: dividing_fp8("row", ROW, (ROWS,)), "fp8_row"),
    "GPTQModel FP8 by block": (lambda: dividing_fp8("block", (128, 128)), "fp8_block"),
    "FP8 by tensor": (
        lambda: eight_bits({"quant_method": "fp8"}, "_scale", WHOLE, scale_shape=()),
        "fp8_tensor",
    ),
    "compressed FP8 by tensor": (
        lambda: eight_bits(compressed("float", 8, "tensor"), "_scale", WHOLE, BF16, (1,)),
        "fp8_tensor",
    ),
    "compressed FP8 by row": (
        lambda: eight_bits(compressed("float", 8, "channel"), "_scale", ROW, BF16),
        "fp8_row",
    ),
    "compressed FP8 by block": (
        lambda: eight_bits(compressed("float", 8, "block", block_structure=[128, 128]), "_scale", (128, 128)),
        "fp8_block",
    ),
    "compressed INT8": (
        lambda: eight_bits(compressed("int", 8, "channel"), "_scale", ROW, element=np.int8),
        "int8_row",
    ),
    "compressed INT8, packed": (lambda: compressed_integers(8, None), "int8_row"),
    "compressed INT4": (compressed_integers, "int4"),
    "compressed INT4, odd": (lambda: compressed_integers(cols=203), "int4"),
    "compressed INT4, packed zeros": (lambda: compressed_integers(zeros="packed"), "uint4"),
    "compressed INT4, bytes of zeros": (lambda: compressed_integers(zeros="bytes"), "uint4"),
    "compressed NVFP4": (lambda: nvfp4(modelopt=False), "nvfp4"),
    "compressed MXFP4": (lambda: mxfp4((ROWS, COLS)), "mxfp4"),
    "gpt-oss": (lambda: mxfp4((3, 40, 96)), "mxfp4"),
    "ModelOpt FP8": (
        lambda: eight_bits(
            {"quant_method": "modelopt", "quant_algo": "FP8"}, "_scale", WHOLE, scale_shape=()
        ),
        "fp8_tensor",
    ),
    "ModelOpt NVFP4": (lambda: nvfp4(modelopt=True), "nvfp4"),
    "ModelOpt FP8 by block": (
        lambda: eight_bits(modelopt("FP8_PB_WO"), "_scale", (128, 128), scale_shape=(5, 1, 3, 1)),
        "fp8_block",
    ),
    "ModelOpt MXFP8": (lambda: eight_bits(modelopt("MXFP8"), "_scale", (1, 32), E8M0), "mxfp8"),
    "ModelOpt INT8": (
        lambda: eight_bits(modelopt("W8A16"), "_scale", ROW, scale_shape=(ROWS,), element=np.int8),
        "int8_row",
    ),
    "ModelOpt NVFP4, swapped nibbles": (swapped_nibbles, "nvfp4"),
    "ModelOpt stack, NVFP4": (lambda: llama4_stack("NVFP4"), "nvfp4"),
    "ModelOpt stack, a tensor scale each": (lambda: llama4_stack("NVFP4", [0.5, 2, 4]), "nvfp4"),
    "ModelOpt stack, FP8": (lambda: llama4_stack("FP8"), "fp8_tensor"),
    "ModelOpt stack, FP8 by row": (lambda: llama4_stack("FP8_PER_CHANNEL_PER_TOKEN"), "fp8_row"),
    "GPTQ, 8 bits": (lambda: gptq(bits=8, symmetric=True), "int8"),
    "GPTQ": (gptq, cuquant.Scheme("uint4", (1, 128), "float16")),
    "GPTQ, symmetric": (lambda: gptq(32, symmetric=True), cuquant.Scheme("int4", (1, 32), "float16")),
    "GPTQ 2, by row": (lambda: gptq(-1, version="gptq_v2"), cuquant.Scheme("uint4", ROW, "float16")),
    "AWQ": (awq, cuquant.Scheme("uint4", (1, 128), "float16")),
    "Quark, plain order": (
        lambda: awq(order=None, zero_points=(5, 11)).declaring(pack_method="order"),
        cuquant.Scheme("uint4", (1, 128), "float16"),
    ),
    "Quark, signed": (
        lambda: awq(zero_points=(0, 1), signed=True).declaring(pack_method="reorder", zero_point=False),
        cuquant.Scheme("int4", (1, 128), "float16"),
    ),
    "AWQ, other groups": (lambda: awq(192), cuquant.Scheme("uint4", (1, 64), "float16")),
}
DEQUANTIZED = {
    "GPTQ, reordered": lambda: gptq(reordered=True),
    "compressed INT4, reordered": lambda: compressed_integers(reordered=True),
    "compressed INT8, zeros": lambda: compressed_integers(8, None, zeros="packed"),
    "GPTQ, 8 bits with zeros": lambda: gptq(bits=8),
    "ModelOpt FP8, scaled inputs": lambda: with_scaled_inputs(
        eight_bits(modelopt("FP8"), "_scale", WHOLE, scale_shape=()), f"{MODULE}.pre_quant_scale"
    ),
    "ModelOpt NVFP4, scaled inputs": lambda: with_scaled_inputs(
        nvfp4(modelopt=True).declaring(quant_algo="NVFP4_AWQ"), f"{MODULE}.pre_quant_scale"
    ),
    "AWQ, a scaled activation": lambda: with_scaled_inputs(awq(), "model.layers.0.mlp.act.scales", True),
    "AWQ, narrow groups": lambda: awq(8),
}
ALL = {name: make for name, (make, _) in HELD.items()} | DEQUANTIZED
