"""When a counter grows and no path does."""
