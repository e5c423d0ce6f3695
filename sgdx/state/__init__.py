"""The state: its format, how moments are stored and rounded, and converting it."""
