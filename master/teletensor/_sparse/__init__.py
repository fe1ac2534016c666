"""The backing of sparse tensors."""
