"""Draws Markdown on a terminal as it streams."""
