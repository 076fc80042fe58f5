"""Measures the ladder, and reads the hardware's counters through Nsight Compute."""
