"""Gluon kernels for sm_80 to sm_89, whose tensor cores take their operands from registers."""
