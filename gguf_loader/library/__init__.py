"""Finds, names and deletes the model files on this machine."""
