"""Measuring: workloads, contenders, checking, timing, result files, tables and plots."""
