"""Serves a monitor's figures to Prometheus."""

from teletensor_protocol.address import Address
from teletensor_worker.errors import StartupError
from teletensor_worker.monitor import Monitor


def serve(bind: Address, monitor: Monitor) -> None:
    raise StartupError("this worker serves no metrics")
