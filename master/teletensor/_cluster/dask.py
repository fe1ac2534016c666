"""Workers beside those of a Dask cluster. Dask starts and stops them, and carries no tensor."""

import logging
import secrets
import time
from typing import TYPE_CHECKING

from teletensor._base.errors import ConnectError
from teletensor._cluster.child import Child, worker_arguments
from teletensor._cluster.cluster import Cluster
from teletensor._cluster.connect import connect
from teletensor_protocol.address import Address

if TYPE_CHECKING:
    from distributed import Client, Worker

log = logging.getLogger(__name__)

_STOP_SECONDS = 3.0

# Inside a Dask worker's process, which several Dask workers may share: by launch and Dask address.
_children: dict[tuple[str, str], Child] = {}


class _Secret(str):
    """Dask logs the arguments of a call that fails."""

    def __repr__(self) -> str:
        return "<token>"


def on_dask(
    client: "Client",
    *,
    backend: str = "auto",
    memory_limit: int | str | None = None,
    timeout: float = 10.0,
    lease: float = 300.0,
) -> Cluster:
    """Starts a worker beside each of a Dask cluster's, and makes them the default cluster.

    Each uses the first GPU that its Dask worker sees, listens on a free port of the same interface,
    and wants a token that is made for this call. It ends on `close()`, or with its Dask worker.

    Args:
        client: A `distributed.Client`, whose workers have teletensor installed. Those that join
            later are not used, so call `client.wait_for_workers` first.
        backend: As for `local`.
        memory_limit: As for `local`. Dask's own limit does not cover these processes.
        timeout: As for `connect`.
        lease: As for `connect`.
    """
    if not hasattr(client, "run") or getattr(client, "asynchronous", True):
        raise TypeError(f"on_dask: expected a distributed.Client that blocks, not {client!r}")
    arguments = worker_arguments("on_dask", backend, memory_limit)
    launch, token = secrets.token_hex(8), _Secret(secrets.token_hex(32))

    def stop() -> None:
        try:
            if client.status == "running":
                client.run(_stop, launch, on_error="ignore")
        except OSError as error:
            log.warning(
                "Dask is out of reach, so our workers will end only with its own: %s", error
            )

    try:
        started = client.run(_start, launch, arguments, token, on_error="return")
        if not started:
            raise ConnectError("on_dask: the Dask cluster has no workers; see wait_for_workers()")
        for name, result in started.items():
            if isinstance(result, BaseException):
                raise ConnectError(f"on_dask: beside {name}, {result}") from result
        addresses = [started[name] for name in sorted(started)]
        cluster = connect(*addresses, token=token, timeout=timeout, lease=lease)
    except BaseException:
        stop()
        raise
    cluster._stop = stop
    return cluster


async def _start(launch: str, arguments: list[str], token: str, dask_worker: "Worker") -> str:
    """Runs on a Dask worker's event loop, which must not block. Returns where to connect."""
    import asyncio

    bind, contact = _host(dask_worker.listen_address), _host(dask_worker.address)
    child = Child(str(Address(bind, 0)), arguments, token)
    _children[launch, dask_worker.address] = child
    return str(Address(contact, Address.parse(await asyncio.to_thread(child.listening_on)).port))


async def _stop(launch: str, dask_worker: "Worker") -> None:
    import asyncio

    if child := _children.pop((launch, dask_worker.address), None):
        child.process.terminate()
        await asyncio.to_thread(child.reap, time.monotonic() + _STOP_SECONDS)


def _host(address: str) -> str:
    """Dask workers inside the client's own process listen on no interface, so ours use loopback."""
    from distributed.comm import get_address_host

    return "127.0.0.1" if address.startswith("inproc:") else str(get_address_host(address))
