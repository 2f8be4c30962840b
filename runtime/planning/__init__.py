"""The memory plan: which device holds each layer, and how long the context is."""
