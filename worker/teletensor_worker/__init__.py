"""The teletensor worker daemon. Its command line and wire protocol are public; this code is not."""

from teletensor_protocol import startup

startup.exit_on_interrupt(
    {"teletensor-worker": 0, "teletensor_worker": 0, "teletensor_worker.health": 130}
)
