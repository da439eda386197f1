"""Leak, bounded or unknown."""
