"""Where a step ends."""
