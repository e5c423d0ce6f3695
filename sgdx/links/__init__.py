"""What goes around an optimizer: chains, clipping, groups, accumulation and averaging."""
