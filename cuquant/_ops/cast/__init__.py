"""Quantizing and dequantizing. The kernels are in kernels/cast/."""
