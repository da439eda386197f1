"""One snapshot of live objects."""
