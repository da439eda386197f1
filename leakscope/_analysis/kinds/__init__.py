"""What to say about each kind of leak."""
