"""Prints replies, tables and messages."""
