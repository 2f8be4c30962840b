"""Measurements. They are run by hand, on a machine that is otherwise idle."""
