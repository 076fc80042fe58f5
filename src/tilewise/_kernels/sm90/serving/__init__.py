"""The kernels for an engine's step: a group's heads are rows of one tile, and keys are gathered row by row."""
