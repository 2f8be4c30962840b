"""Triton kernels on packed weights, replayed as CUDA graphs."""
