"""Measurements of growth, with no sentences."""
