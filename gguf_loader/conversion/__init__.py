"""Describes how the safetensors checkpoints of each model family become GGUF files."""
