"""`pipeline.linear` and `pipeline.quantize`: our kernels as torch operators."""
