"""The one layer of flash-attn that belongs to attention: rotary embedding."""
