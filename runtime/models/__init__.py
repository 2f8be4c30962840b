"""One file per architecture, wiring shared layers."""
