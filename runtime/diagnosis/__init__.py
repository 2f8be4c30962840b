"""Finds where two ways of running a model part."""
