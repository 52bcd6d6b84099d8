"""Our kernels inside PyTorch models: `linear`, `accelerate` and `restore`. Needs torch."""
