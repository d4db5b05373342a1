"""Hadamard transforms. The kernels are in kernels/hadamard/."""
