"""Finds the setting that breaks a run, and checks a device's kernels."""
