"""Turns messages into a prompt."""
