"""Measures the variants of `hopper`, and fits the model that ranks them."""
