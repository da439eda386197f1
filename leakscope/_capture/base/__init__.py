"""What keeps the watched program safe."""
