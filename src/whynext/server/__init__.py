"""The HTTP service and its web page: thin callers of the Python API."""
