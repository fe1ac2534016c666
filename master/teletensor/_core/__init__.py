"""Tensor, Device, the dispatch function, the dense backing and the stack of default clusters."""
