"""Reads the values that several commands take alike."""

import math
from collections.abc import Sequence

import typer


def words(values: Sequence[str] | None) -> list[str]:
    """Names that are given one by one, or with commas between."""
    return [word.strip() for value in values or () for word in value.split(",") if word.strip()]


def finite(value: float | None) -> float | None:
    """A flag's callback. NaN passes any range."""
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a finite number")
    return value
