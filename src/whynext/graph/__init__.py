"""The typed graph: storage, paths, SQL, statistics and export."""
