"""Turns messages into a prompt, and a reply into thoughts, an answer and tool calls."""
