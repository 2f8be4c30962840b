"""Runs models: generation, drafters, architectures, execution and back ends."""
