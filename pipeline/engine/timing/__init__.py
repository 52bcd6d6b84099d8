"""Taking timed turns, and summing up their samples."""
