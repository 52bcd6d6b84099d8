# Drawn like `models`: six layers with a bias, six input gradients and six weight gradients.
sizes: ["draw:training"]
