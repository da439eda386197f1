"""Which line makes a path grow."""
