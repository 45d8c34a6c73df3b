"""The pipeline of the prospects and graph jobs."""
