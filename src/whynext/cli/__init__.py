"""The command-line interface, a thin layer over the Python API.

Typer derives option names from parameter names, and help text from the commands' docstrings.
"""
