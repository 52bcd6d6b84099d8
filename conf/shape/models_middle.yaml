# The shapes of `models` with 129 to 1024 tokens.
sizes: ["draw:middle"]
