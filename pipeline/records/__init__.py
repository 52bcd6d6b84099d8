"""What a run writes down. docs/reference/results.md describes each file and field."""
