"""The public functions, by family. Each module's `Methods` gives Tensor the same functions."""
