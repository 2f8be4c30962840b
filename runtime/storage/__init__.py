"""Run files and state files."""
