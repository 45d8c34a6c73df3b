"""In-memory data structures that all jobs share."""
