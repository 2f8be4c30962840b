"""`longdraft models`."""
