"""The transformers adapter. `masks` runs once in a forward pass, and `layer` runs in every attention layer."""
