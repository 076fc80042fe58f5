"""The `hopper` backend: Gluon kernels around the wgmma of sm_90."""
