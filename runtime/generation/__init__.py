"""The generation loop, its settings, its stop rules and its events."""
