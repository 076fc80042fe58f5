"""The forward kernels, and their plans."""
