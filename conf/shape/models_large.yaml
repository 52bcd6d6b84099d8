# The shapes of `models` with 1025 to 8192 tokens.
sizes: ["draw:large"]
