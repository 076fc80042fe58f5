"""The `torch` backend: tiled attention in plain PyTorch, for any device."""
