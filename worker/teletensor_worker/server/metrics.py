"""Serves a monitor's figures to Prometheus.

No label holds anything that a client chose. That bounds the number of series, and keeps published
names from whoever can reach the port but has no token.
"""

from __future__ import annotations

import logging
import typing
from collections.abc import Iterator
from typing import TYPE_CHECKING

from teletensor_protocol.address import Address
from teletensor_protocol.messages import FailureKind
from teletensor_worker.errors import StartupError
from teletensor_worker.services.status import Monitor

if TYPE_CHECKING:
    from prometheus_client import Metric

log = logging.getLogger(__name__)


def serve(bind: Address, monitor: Monitor) -> None:
    """Answers scrapes on threads of its own, for as long as the process lives."""
    from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server

    registry = CollectorRegistry()
    registry.register(_Collector(monitor))
    ProcessCollector(registry=registry)
    host = "0.0.0.0" if bind.host == "*" else bind.host
    try:
        server, _ = start_http_server(bind.port, host, registry)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot serve metrics on {_url(bind)}: {error}") from None
    log.info("serving metrics on %s", _url(Address(host, server.server_port)))


def _url(address: Address) -> str:
    return f"http{str(address).removeprefix('tcp')}/metrics"


class _Collector:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[Metric]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily

        monitor = self._monitor
        report, totals = monitor.report(), monitor.totals
        about = {"backend": monitor.backend_name, "hardware": monitor.hardware}
        yield InfoMetricFamily("teletensor_worker", "What the worker runs on.", about)

        storages = sum(client.storages for client in report.clients)
        queued = sum(client.queued for client in report.clients)
        for name, value, meaning in (
            ("memory_allocated_bytes", report.allocated, "Memory that tensors take."),
            ("memory_limit_bytes", report.limit, "Memory that tensors may take."),
            ("memory_capacity_bytes", report.total_memory, "Memory of the GPU or the machine."),
            ("storages", storages, "Storages that clients hold."),
            ("queued_commands", queued, "Commands that are waiting or running."),
            ("published_names", report.published_count, "Published names."),
            ("published_bytes", report.published_bytes, "Size of what is published."),
        ):
            yield GaugeMetricFamily(f"teletensor_{name}", meaning, value)

        gone = sum(client.lease_left is not None for client in report.clients)
        clients = GaugeMetricFamily(
            "teletensor_clients", "Clients, connected or kept by their lease.", labels=["state"]
        )
        clients.add_metric(["connected"], len(report.clients) - gone)
        clients.add_metric(["gone"], gone)
        yield clients

        for name, value, meaning in (
            ("commands", totals.commands, "Commands finished, failed ones included."),
            ("received_bytes", totals.bytes_received, "Bytes received on the worker's port."),
            ("sent_bytes", totals.bytes_sent, "Bytes sent on the worker's port."),
        ):
            yield CounterMetricFamily(f"teletensor_{name}", meaning, value)

        failures = CounterMetricFamily(
            "teletensor_command_failures", "Commands that failed or were skipped.", labels=["kind"]
        )
        for kind in typing.get_args(FailureKind):  # All of them, so that `rate` sees the first.
            failures.add_metric([kind], totals.failures[kind])
        yield failures
