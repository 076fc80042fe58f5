"""The `triton` backend: portable kernels for sm_80 and later."""
