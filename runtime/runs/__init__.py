"""What can be done with a saved run: resume, read, verify and fork it."""
