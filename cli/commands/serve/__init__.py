"""`longdraft serve`. The server itself is in `server/`."""
