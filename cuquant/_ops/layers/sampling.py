"""Choosing each sequence's next token. See kernels/layers/logits.cuh."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._formats.dtypes import FLOAT32
from ..._integers import ceil_div
from ..._launch import WARP, Part, Plan, fast_divmod, reads, updates, writes
from ..._reference import sampling
from ..._spec import Array, Arrays, DType, Spec, Specs
from ..base import Buffers
from . import matrices
from .matrices import INT32, LocalOperation, check_operand, reader, shape_of_rank, view_of

_UINT32: DType = np.dtype(np.uint32)
_QUAD = 4  # the logits that a lane takes
_SUMMARY_WORDS = 4
_DRAWING_THREADS = 1024
_DRAWING_BYTES = 4 * _DRAWING_THREADS + 1024  # room for the kernel's `Shared`


@dataclass(frozen=True)
class Sample(LocalOperation):
    """Draws "tokens" from "logits", and adds 1 to "lengths", both in place.

    Each row has its own "temperature", "top_k", "top_p" and "seeds". The noise depends only on the row's seed
    and its length. Tokens that tie with the last one that a filter keeps are kept too. A row with a NaN
    gets NO_TOKEN.
    """

    def results(self, inputs: Specs) -> dict[str, Spec]:
        batch, vocabulary = shape_of_rank(inputs, "logits", "batch", "vocabulary")
        if not 0 < vocabulary < 2**30:
            raise ValueError(f"logits must have from 1 to 2^30 - 1 columns, got {vocabulary}")
        for name, shape, dtype in [
            ("logits", (batch, vocabulary), FLOAT32),
            ("temperature", (batch,), FLOAT32),
            ("top_k", (batch,), INT32),
            ("top_p", (batch,), FLOAT32),
            ("seeds", (batch, 2), _UINT32),
            ("tokens", (batch, 1), INT32),
            ("lengths", (batch,), INT32),
        ]:
            check_operand(inputs, name, shape, dtype)
        return {"tokens": inputs["tokens"], "lengths": inputs["lengths"]}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        scores, lengths = sampling.finite(xp, inputs["logits"]), inputs["lengths"]
        temperature, top_k, top_p = (inputs[name][:, None] for name in ("temperature", "top_k", "top_p"))
        if xp is not np or temperature.any():  # greedy decoding on the host is spared the sort
            is_kept = scores >= sampling.least_kept(xp, scores, temperature, top_k, top_p)
            noise = sampling.gumbel_noise(xp, inputs["seeds"], lengths, scores.shape[1])
            scores = xp.where(is_kept, scores + temperature * noise, -np.inf)
        has_nan = xp.isnan(inputs["logits"]).any(1, keepdims=True)
        tokens = xp.where(has_nan, sampling.NO_TOKEN, scores.argmax(1, keepdims=True))
        return tokens.astype(np.int32), lengths + 1

    def plan(self, plan: Plan, operands: Buffers) -> None:
        batch, vocabulary = operands["logits"].spec.shape
        groups = ceil_div(vocabulary, WARP * _QUAD)
        summaries = plan.scratch((batch, groups, _SUMMARY_WORDS), _UINT32)
        members = {
            "values": reader(operands, "logits", _QUAD),
            **{name: reader(operands, name, 1) for name in ("temperature", "seeds")},
            "vocabulary": vocabulary,
        }
        logits = Part({}, members)
        arguments = {
            "logits": logits,
            "lengths": reader(operands, "lengths", 1),
            "summaries": writes(summaries.slot),
            "batch": batch,
            "groups": fast_divmod(groups),
        }
        ctas = ceil_div(batch * groups * WARP, matrices.THREADS)
        plan.launch("layers/summarize", {}, arguments, ctas=ctas, threads=matrices.THREADS)

        arguments = {
            "logits": logits,
            **{name: reader(operands, name, 1) for name in ("top_k", "top_p")},
            **{
                name: matrices.matrix(view_of(operands[name], name), updates, 1)
                for name in ("tokens", "lengths")
            },
            "summaries": reads(summaries.slot),
            "groups": groups,
        }
        plan.launch(
            "layers/draw",
            {"SHARED_BYTES": _DRAWING_BYTES},
            arguments,
            ctas=batch,
            threads=_DRAWING_THREADS,
            shared_bytes=_DRAWING_BYTES,
        )
