"""The `hopper` backend: persistent, warp-specialised Gluon kernels for sm_90."""
