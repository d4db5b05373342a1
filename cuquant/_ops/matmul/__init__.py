"""Matrix products: the operation, its operands as kernels read them, and each kernel's launch."""
