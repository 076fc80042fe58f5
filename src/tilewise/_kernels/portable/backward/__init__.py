"""The backward kernels, and their plans."""
