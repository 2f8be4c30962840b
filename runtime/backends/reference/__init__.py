"""Plain torch in float32: the readable definition of each op."""
