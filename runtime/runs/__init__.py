"""Runs that outlive a process: the worker, recovery, and the files that keep a run."""
