"""DataLoader workers."""
