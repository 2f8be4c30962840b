"""Declares, parses, merges and documents the flags, and translates them into the runtime's options."""
