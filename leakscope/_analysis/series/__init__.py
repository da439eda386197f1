"""Series of numbers, and the judge of their growth."""
