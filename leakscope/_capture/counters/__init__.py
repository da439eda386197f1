"""What is read at each step."""
