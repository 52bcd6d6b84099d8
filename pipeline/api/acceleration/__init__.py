"""`pipeline.accelerate`: finding where our kernels make a model faster, and using them there."""
