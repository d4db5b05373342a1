"""Plans: which kernels to launch, worked out from shapes, strides and the GPU's limits alone."""

from .launch import Buffer, Gpu, Kernel, Launch, Plan

__all__ = ["Buffer", "Gpu", "Kernel", "Launch", "Plan"]
