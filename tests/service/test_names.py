"""Host names that stand for several addresses. tests/compose does this with a real name server."""

import random
import socket
import time

import pytest

import teletensor as tt
from tests.support.workers import TOKEN


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


needs_ipv6 = pytest.mark.skipif(not has_ipv6(), reason="needs IPv6 on the loopback interface")


@pytest.fixture
def pool(monkeypatch):
    """The addresses of the name `pool`. They are handed out shuffled, as name servers do."""
    hosts, look_up = [], socket.getaddrinfo

    def getaddrinfo(host, *args, **kwargs):
        listed = random.sample(hosts, len(hosts)) if host == "pool" else [host]
        return [entry for each in listed for entry in look_up(each, *args, **kwargs)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return hosts


def port_of(worker):
    return int(worker.address.rpartition(":")[2])


def attached(*addresses, **options):
    with tt.connect(*addresses, token=TOKEN, **options) as cluster:
        for device in cluster.devices:
            assert tt.ones(2, device=device).tolist() == [1, 1]
        return [device.address for device in cluster.devices]


def test_a_name_attaches_to_all_of_its_workers_in_order_or_to_none(workers, pool):
    first = workers.start(bind="127.0.0.2:0")
    port = port_of(first)
    second = workers.start(bind=f"127.0.0.10:{port}")
    pool += ["127.0.0.10", "127.0.0.2", "127.0.0.10", "::1"]
    for _ in range(4):
        assert attached(f"pool:{port}") == [first.address, second.address]
    assert attached(second.address, f"pool:{port}") == [second.address, first.address]

    second.kill()
    with pytest.raises(tt.ConnectError, match=r"pool:\d+ \(127\.0\.0\.10\)"):
        attached(f"pool:{port}", timeout=0.2)


def test_a_name_is_followed_when_its_one_worker_moves(workers, pool):
    first = workers.start(bind="127.0.0.2:0")
    pool.append("127.0.0.2")
    with tt.connect(f"pool:{port_of(first)}", token=TOKEN):
        x = tt.ones(1)
        x.item()
        workers.start(bind=f"127.0.0.3:{port_of(first)}")
        pool[0] = "127.0.0.3"
        first.kill()
        with pytest.raises(tt.WorkerLostError, match="the worker was restarted"):
            x.item()
        assert tt.ones(1).item() == 1


def test_a_worker_with_several_addresses_is_attached_once(workers):
    worker = workers.start()
    name = f"tcp://localhost:{port_of(worker)}"
    assert attached(name, worker.address) == [name]


@needs_ipv6
def test_the_other_family_may_be_closed_or_silent_or_hold_another_worker(workers, pool):
    port = port_of(workers.start(bind="[::1]:0"))
    name = f"tcp://pool:{port}"
    pool += ["127.0.0.1", "::1"]
    assert attached(name) == [name]

    started = time.monotonic()
    with socket.create_server(("127.0.0.1", port)):  # It accepts, and says nothing.
        assert attached(name, timeout=60) == [name]
    assert time.monotonic() - started < 30

    pool[0] = "127.0.0.3"
    pool.append("127.0.0.4")
    others = [workers.start(bind=f"{host}:{port}").address for host in ("127.0.0.3", "127.0.0.4")]
    assert attached(name) == [*others, f"tcp://[::1]:{port}"]


def test_silent_addresses_are_waited_for_together(pool):
    servers = [socket.create_server(("127.0.0.2", 0))]
    port = servers[0].getsockname()[1]
    pool += [f"127.0.0.{number}" for number in range(2, 42)]
    servers += [socket.create_server((host, port)) for host in pool[1:]]
    started = time.monotonic()
    with pytest.raises(tt.ConnectError, match="timed out"):
        attached(f"pool:{port}", timeout=0.3)
    assert time.monotonic() - started < 0.3 * len(pool) / 2
    for server in servers:
        server.close()


def test_the_token_may_be_in_a_file_that_the_environment_names(workers, monkeypatch):
    monkeypatch.setenv("TELETENSOR_TOKEN_FILE", str(workers.token_file))
    address = workers.start(token=False).address
    with tt.connect(address), tt.connect(address, token=TOKEN):
        assert tt.ones(1).item() == 1
    workers.token_file.unlink()
    with pytest.raises(tt.AuthenticationError, match="cannot get the token"):
        tt.connect(address)
