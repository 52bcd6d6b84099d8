"""Loading, inspecting and calling the kernels that users write."""
