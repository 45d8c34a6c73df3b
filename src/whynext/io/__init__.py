"""Reads users' files into typed tables, and writes result files."""
