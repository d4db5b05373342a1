"""Runs CUDA kernels on the CPU. runtime/ is what runs them, and include/ is CUDA for the host's compiler."""
