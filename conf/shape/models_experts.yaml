# Drawn like `models`: 16 grouped products, each one GPU's share of a layer's experts.
sizes: ["draw:experts"]
