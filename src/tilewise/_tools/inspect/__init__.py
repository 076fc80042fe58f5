"""Compiles kernels without a GPU, and reads what the compiler made of them."""
