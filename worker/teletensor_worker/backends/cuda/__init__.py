"""Launch plans for our CUDA kernels. Only `gpu`, `compiler` and `backend` import CuPy."""
