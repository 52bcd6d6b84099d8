# The shapes of `models` with up to 128 tokens.
sizes: ["draw:small"]
