"""Holds the path to `rotary`."""
