"""Masked SiLU on the experts of one of 8 ranks: 36 x 6144 x 4096, beside SGLang."""

import numpy as np

from cuquant import to_numpy
from cuquant.testing import assert_all_close_or_tiny_diff, create_per_token_group_quant_test_data

from . import cases, peers, timing

_BUFFERS = 4  # taken in turn, so that the live rows are not found in the cache
_RANKS, _WIDTH = 8, 2048


def _data(tokens, mode, width=_WIDTH):
    flags = {"fuse_silu_and_mul": True, "masked_layout_mode": mode}
    return create_per_token_group_quant_test_data(tokens, width, _RANKS, flags)


def _measure(layout, inputs, counts, with_sglang):
    """The bytes that the live rows must move, and each library's time."""
    cast = cases.grouped(layout, silu=True)
    live = np.nonzero(np.arange(inputs[0].shape[1]) < to_numpy(counts)[:, None])
    sample = tuple(index[:: len(index) // 256 + 1] for index in live)
    expected = cast(to_numpy(inputs[0][sample])).codes
    jobs = [(x, cast(x, masked_m=counts)) for x in inputs] * 8
    x, q = jobs[0]
    assert_all_close_or_tiny_diff(expected, q.codes[sample])
    times = {"cuquant": timing.seconds(lambda job: cast(job[0], masked_m=counts, out=job[1]), jobs)}
    if with_sglang:
        q.codes.view(np.uint8).fill(0)
        kernel = peers.sglang_modules()["groups", (layout, True)].masked
        tensors = [[peers.tensor(a) for a in (x, q.codes, q.scales, counts)] for x, q in jobs]
        times["SGLang"] = peers.graph_seconds(lambda *operands: kernel(*operands, -1), tensors)
        theirs = to_numpy(q.codes[sample]).astype(np.float32)
        assert np.linalg.norm(theirs - expected) < 0.03 * np.linalg.norm(theirs)
    return len(live[0]) * sum(a[0, 0].nbytes for a in (x, q.codes, q.scales)), times


def rows(copy, with_peers):
    timing.release()
    x, _ = _data(6120, "balanced")
    inputs = [x, *(x.copy() for _ in range(_BUFFERS - 1))]
    with_sglang = with_peers and "SGLang" in peers.installed()
    for layout in "packed", "column":
        for tokens in 6120, 128, 16, 1:
            for mode in ["balanced", "imbalanced", "extreme"][: 3 if tokens > 1 else 1]:
                moved, times = _measure(layout, inputs, _data(tokens, mode, width=1)[1], with_sglang)
                row = {"layout": layout, "live rows": tokens, "spread": mode}
                for name, time in times.items():
                    row[f"{name}, us"] = f"{time * 1e6:.2f}"
                    row[f"{name}, share"] = f"{moved / time / copy:.1%}" * (tokens > 128)
                yield row
