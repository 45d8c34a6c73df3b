"""Parsers for cell values."""
