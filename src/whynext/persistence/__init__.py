"""The model directory and its file formats."""
