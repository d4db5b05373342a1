"""Attention over plain or quantized caches. The kernels are in kernels/attention/."""
