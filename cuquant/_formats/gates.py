"""Gated activations: `function(gate) * up`, where both lie along the last axis."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._checks import check_choice, checked_number
from .._spec import Shape

FUNCTIONS = "silu", "gelu", "gelu_tanh"  # the reference and kernels/formats/gates.cuh have these names


@dataclass(frozen=True)
class Gate:
    """``function(minimum(gate, limit)) * (clip(up, -limit, limit) + beta)``, for ``activation=``.

    Each factor is rounded to the input's dtype, and so is their product.

    Parameters
    ----------
    function : {"silu", "gelu", "gelu_tanh"}
        "silu" is ``g * sigmoid(alpha * g)``, and "gelu_tanh" is GELU's approximation by tanh.
    limit : float, optional
        Positive.
    alpha : float
        For "silu" only.
    beta : float
    interleaved : bool
        Gate and up are the even and the odd columns, and not the two halves.

    Examples
    --------
    >>> gpt_oss = cuquant.Gate(limit=7, alpha=1.702, beta=1, interleaved=True)
    >>> cuquant.dequantize(cuquant.quantize(np.array([9, 9, 0, 9], np.float32), activation=gpt_oss)).round(3)
    array([56.,  0.], dtype=float32)
    """

    __module__ = "cuquant"  # pickles must not depend on private names

    function: str = "silu"
    limit: float | None = None
    alpha: float = 1.0
    beta: float = 0.0
    interleaved: bool = False

    def __post_init__(self) -> None:
        check_choice("function", self.function, FUNCTIONS)
        for name in ("alpha", "beta") if self.limit is None else ("alpha", "beta", "limit"):
            object.__setattr__(self, name, checked_number(getattr(self, name), name))
        if self.limit is not None and self.limit <= 0:
            raise ValueError(f"limit must be positive or None, got {self.limit}")
        if self.alpha != 1 and self.function != "silu":
            raise ValueError(f"alpha is for 'silu' only, got {self.alpha} with {self.function!r}")
        if not isinstance(self.interleaved, bool | np.bool_):
            raise TypeError(f"interleaved must be True or False, got {self.interleaved!r}")
        object.__setattr__(self, "interleaved", bool(self.interleaved))


ACTIVATIONS = {f"{function}_and_mul": Gate(function) for function in FUNCTIONS}


def as_gate(activation: str | Gate) -> Gate:
    if isinstance(activation, Gate):
        return activation
    check_choice("activation, unless it is None or a Gate,", activation, ACTIVATIONS)
    return ACTIVATIONS[activation]


def gated_shape(shape: Shape) -> Shape:
    if shape[-1] % 2:
        raise ValueError(f"x must have an even width, as much gate as up, for an activation, got {shape}")
    return *shape[:-1], shape[-1] // 2


def gate_config(gate: Gate | None) -> dict[str, Any] | None:
    """A model has one gate, so its numbers are compiled in."""
    if gate is None:
        return None
    return {
        "Function": f"gates::{gate.function}",
        "LIMITED": gate.limit is not None,
        "LIMIT": gate.limit or 0.0,
        "ALPHA": gate.alpha,
        "BETA": gate.beta,
        "INTERLEAVED": gate.interleaved,
    }
