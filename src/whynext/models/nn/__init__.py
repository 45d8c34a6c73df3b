"""Neural network layers and operations."""
