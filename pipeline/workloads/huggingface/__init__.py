"""Hugging Face configs: from a model's weights to the GEMMs that one GPU runs."""
