"""Times a loaded model and its drafters."""
