"""Faults planted in the kernel source must fail the checks that the other tests use."""

import numpy as np
import pytest

from cuquant import Rotation

from ..support import targets
from ..support.checks import check_fused, check_round_trip, check_transform, normal
from ..support.products import check_product, operand
from ..support.targets import ADA, HOPPER, TURING


def cast(scheme, shape):
    return lambda target: check_round_trip(target, normal(shape), scheme)


def transform(shape):
    return lambda target: check_transform(target, normal(shape, np.float16), 1)


def product(m, n, k):
    return lambda target: check_product(
        operand(target, (m, k), "fp8"), operand(target, (n, k), "fp8_block").T
    )


FAULTS = {
    "no barrier between warps' maxima": (HOPPER, "__syncthreads();", ";", cast("fp8_block", (128, 128))),
    "no barrier between levels": (
        HOPPER,
        "sync_levels<First, Either<Middle::IDLE, Last, Middle>>();",
        "",
        transform((2, 4096)),
    ),
    "no warp barrier": (HOPPER, "__syncwarp();", "", transform((2, 16384))),
    "a race that no result shows": (
        HOPPER,
        "if (!idle && (",
        "if ((",
        lambda target: check_fused(target, normal((1, 12288), "f4"), "fp8_row", Rotation()),
    ),
    "results over operands that are still read": (
        HOPPER,
        "if constexpr (SHARES > 1) __syncthreads();",
        "",
        lambda target: check_fused(target, normal((1, 11008)), "fp8", Rotation()),
    ),
    "no wait for a cluster's results": (HOPPER, "landed.await(0);", "", transform((1, 65536))),
    "a read past a ragged edge": (
        HOPPER,
        "i, at + i < line.length",
        "i, at + i <= line.length",
        cast("fp8", (3, 130)),
    ),
    "a last element not written": (
        HOPPER,
        "(line.length - at - head,",
        "(line.length - at - head - 1,",
        cast("fp8", (3, 130)),
    ),
    "a row too many": (HOPPER, "index < shape.rows", "index <= shape.rows", cast("fp8_block", (100, 128))),
    "ties rounded up": (TURING, "- 1 + (bits >> DROPPED & 1)", "", cast("fp8", (16, 1024))),
    "int8 truncated": (HOPPER, "__float2int_rn(value)", "int(value)", cast("int8", (1, 128))),
    "no wait for the previous kernel": (HOPPER, "    await_previous_kernel();", "", cast("fp8", (1, 128))),
    "no wait for panels": (
        HOPPER,
        "if (!panels_are_full) panels.await_full();",
        "",
        product(20, 128, 256),
    ),
    "no wait for the tensor cores": (HOPPER, "await_wgmmas<0>();", "", product(20, 128, 256)),
    "panels refilled early": (HOPPER, "empty_barrier().await(phase ^ 1);", "", product(20, 384, 4096)),
    "a box refilled early": (
        HOPPER,
        "if (Out::USES_TMA && is_elected()) await_tma_stores<0>();",
        "",
        product(512, 512, 128),
    ),
    "no wait for cp.async": (ADA, "  await_copies<PENDING>();", "", product(20, 32, 2048)),
    "an early read of weights that are not frozen": (
        HOPPER,
        "CONSTANT_B = false",
        "CONSTANT_B = true",
        product(1, 16, 128),
    ),
    "rows of a overwritten while a team reads them": (
        HOPPER,
        "sync_team();  // before",
        "// before",
        product(9, 96, 4096),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    gpu, right, wrong, check = FAULTS[fault]
    with targets.emulated(gpu).active() as target:
        check(target)
    faulty = targets.emulated(gpu, edit=lambda code: code.replace(right, wrong))
    with faulty.active(), pytest.raises(AssertionError):
        check(faulty)
