"""Answers a file of requests, and goes on where an earlier run stopped."""
