"""Process-level helpers: logging, threads, devices, clusters and formatting."""
