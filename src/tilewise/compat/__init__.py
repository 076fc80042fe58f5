"""Adapters for code that was written against another attention library."""
