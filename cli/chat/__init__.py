"""`longdraft chat`."""
