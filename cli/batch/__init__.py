"""`longdraft batch`."""
