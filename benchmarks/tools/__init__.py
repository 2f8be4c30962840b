"""Programs that make data: traces, models and tile settings."""
