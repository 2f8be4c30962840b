"""Reads GGUF files and their tokenizers, and fetches or converts models from a hub."""
