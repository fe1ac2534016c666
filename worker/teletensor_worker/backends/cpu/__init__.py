"""The NumPy backend: ops that work in blocks, so that scratch memory stays small."""
