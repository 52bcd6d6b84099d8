# Layers of public models, 16 in each class of token counts. Another draw= gives other shapes.
sizes: ["draw:small", "draw:middle", "draw:large"]
