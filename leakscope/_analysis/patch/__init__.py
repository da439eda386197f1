"""The edit that would cure a leak."""
