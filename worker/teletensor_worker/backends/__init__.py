"""Where tensors live, and the kernels that work on them."""
