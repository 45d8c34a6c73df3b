"""The pipeline of the sessions job."""
