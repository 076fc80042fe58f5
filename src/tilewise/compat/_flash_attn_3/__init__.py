"""FlashAttention-3's package, `flash_attn_3`. Its one module is the adapter `flash_attn_interface`."""

from tilewise.compat import flash_attn_interface

__version__ = flash_attn_interface.__version__
