"""Pieces that more than one backend uses."""
