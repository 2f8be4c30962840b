"""`longdraft bench`."""
