"""How NumPy, einops and pickle treat a Tensor."""
