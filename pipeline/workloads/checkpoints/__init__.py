"""A Hugging Face model's own weights and activations. Needs the [models] extra."""
