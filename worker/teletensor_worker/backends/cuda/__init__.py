"""Launch plans for our CUDA kernels. Plans import no CuPy, so they are tested with no GPU."""
