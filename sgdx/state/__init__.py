"""The state: its format, and how its moments are laid out, stored and rounded."""
