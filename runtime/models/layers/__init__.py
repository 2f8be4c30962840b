"""Layers that architectures share. A layer holds its weights, its state and the buffers that it works in."""
