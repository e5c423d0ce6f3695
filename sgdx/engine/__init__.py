"""The engine: runs links on trees, joining their work into as few passes as it can."""
