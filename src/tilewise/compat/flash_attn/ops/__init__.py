"""Holds the path to `ops.triton.rotary`. flash-attn's fused norms and losses are not provided."""
