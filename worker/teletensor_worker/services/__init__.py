"""What a worker does besides ops: files, published names, transfers and status."""
