"""Downloads models, and finds those that are on this machine."""
