"""What BLAS libraries and PyTorch's TunableOp log. All of them are column-major."""
