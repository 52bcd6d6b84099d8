"""Checking and timing backends on one case. It knows neither Hydra nor run folders."""
