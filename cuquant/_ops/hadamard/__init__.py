"""Hadamard transforms. The kernels are in kernels/hadamard/, whose files explain the terms.

A block of `order * inner` values is multiplied by the Kronecker product of a matrix of that order and
Sylvester's matrix of order `inner`, which is a power of two. As in an FFT, the work falls into levels, each
of which takes one radix of a value's position. A `Schedule` says which three levels, and by how many threads.

To follow a call, begin at `transform.py`, which holds the operation, and `passes.py`, which plans its
launches. A cast begins at `lanes.py` if its rotation is narrow, and otherwise at `fused.py`.
"""
