"""Fits, updates and rebuilds models."""
