"""`longdraft doctor`."""
