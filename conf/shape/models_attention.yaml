# Drawn like `models`: 16 batches of attention's products, one for each head.
sizes: ["draw:attention"]
