"""The teletensor worker daemon. Its command line and wire protocol are public; this code is not."""

import os

from teletensor_protocol import startup

startup.exit_on_interrupt(
    {"teletensor-worker": 0, "teletensor_worker": 0, "teletensor_worker.health": 130}
)

# NumPy's threads would spin for 0.1 s at the start and after each product, on cores that a master
# or other workers may need. This is 2**20 cycles, and is read when NumPy is imported.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
