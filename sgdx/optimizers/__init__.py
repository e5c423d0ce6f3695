"""The factories that users call: each checks its arguments, and makes a link from a rule."""
