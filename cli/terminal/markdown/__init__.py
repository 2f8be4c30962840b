"""Draws Markdown while it streams."""
