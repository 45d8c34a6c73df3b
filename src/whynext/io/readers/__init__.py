"""One reader for each type of input table."""
