"""Adapters for code that was written against another attention library. Each is imported by its own name."""

from tilewise.compat._install import install

__all__ = ["install"]
