"""The ops interface and its three implementations."""
