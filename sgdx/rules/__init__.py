"""Rules: their vocabulary, their arithmetic, and the factories that users call."""
