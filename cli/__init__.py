"""The `longdraft` command: parses flags and prints."""
