"""`longdraft models`: lists, downloads and removes models."""
