"""How each result moved over many runs."""
