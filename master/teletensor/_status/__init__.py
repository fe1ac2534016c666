"""Shows the state of workers and tensors to people."""
