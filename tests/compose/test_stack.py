"""What `make up` gives an operator."""

import json
import re
import time

import numpy as np
import pytest

import teletensor as tt
from tests.compose.stack import ROOT, compose, docker, run
from tests.support.workers import eventually

LIST_WORKERS = """
import teletensor as tt
for _ in range(10):
    with tt.connect() as cluster:
        assert all(tt.ones(3, device=each).sum().item() == 3 for each in cluster.devices)
        print(*(device.address for device in cluster.devices))
"""


def test_the_master_runs_the_demo_on_the_workers(stack):
    assert len(stack.workers) == 2
    assert stack.workers[0].address in stack.demo_output
    assert "accuracy: 98.83%" in stack.demo_output


def test_workers_are_healthy_and_not_root(stack):
    for worker in stack.workers:
        assert worker.health()["Status"] == "healthy"
        assert docker("exec", worker.name, "id", "-u") == "10001"
        assert not worker.inspect()["HostConfig"]["PortBindings"]


def test_the_token_is_in_the_secret_and_nowhere_else(stack):
    worker = stack.workers[0]
    image = worker.inspect()["Image"]
    assert len(stack.token) == 64
    assert docker("exec", worker.name, "cat", "/run/secrets/token") == stack.token
    assert stack.token not in json.dumps(worker.inspect()) + worker.log()
    assert stack.token not in docker("history", "--no-trunc", image)
    bare = run("docker", "run", "--rm", "--network", "none", image, check=False)
    assert bare.returncode == 1
    assert "cannot get the token" in bare.stderr


def test_strangers_are_refused(stack):
    for options in ({"token": "a guess"}, {"insecure": True}):
        with pytest.raises(tt.AuthenticationError):
            tt.connect(stack.workers[0].address, **options)


def test_tensors_go_to_one_container_and_on_to_the_other(stack):
    data = np.random.default_rng(0).standard_normal((3000, 4000), np.float32)
    with stack.connect() as cluster:
        x = tt.tensor(data, device=cluster.devices[0]).to(cluster.devices[1])
        np.testing.assert_array_equal(x.numpy(), data)
        np.testing.assert_array_equal(x.topk(3).indices, np.argsort(-data, kind="stable")[:, :3])
        np.testing.assert_array_equal((x > 4).nonzero(), np.argwhere(data > 4))
        np.testing.assert_allclose(x.var(dim=0), data.var(0, np.float64, ddof=1), rtol=1e-6)


def test_published_tensors_outlive_a_kill_and_a_new_container(stack):
    with stack.connect() as cluster:
        cluster.publish("kept", tt.arange(10, device=cluster.sharded()))
    before = {worker.name for worker in stack.workers}
    for worker in stack.workers:
        worker.kill()
    compose("up", "--detach", "--force-recreate", "worker")
    stack.up()
    assert before.isdisjoint(worker.name for worker in stack.workers)

    options = ["-T", "--rm", "--no-deps", "master", "teletensor"]
    seen = json.loads(compose("run", *options, "status", "--json"))["workers"]
    assert [each["published"] for each in seen] == [[{"name": "kept", "nbytes": 40}]] * 2
    assert compose("run", *options, "topk", "kept", "-k", "1").split() == ["9", "9"]
    with stack.connect() as cluster:
        cluster.unpublish("kept")


def test_the_health_check_passes_during_a_long_op_and_opens_no_session(stack):
    worker = stack.workers[0]
    with stack.connect(timeout=1) as cluster:
        log = worker.log()
        ones = tt.ones(10_000, 10_000, dtype=tt.uint8, device=cluster.devices[0])
        cluster.synchronize()
        ones @ ones  # NumPy has no fast loop for integers, so this takes many minutes.
        try:
            earlier = {check["Start"] for check in worker.health()["Log"]}

            def checks():
                return [each for each in worker.health()["Log"] if each["Start"] not in earlier]

            eventually(lambda: len(checks()) >= 3, 60)
            assert [check["ExitCode"] for check in checks()] == [0, 0, 0]
            assert worker.log() == log
            busy = docker("stats", "--no-stream", "--format", "{{.CPUPerc}}", worker.name)
            assert float(busy.rstrip("%")) > 10, "the op has ended too soon"

            started = time.monotonic()
            docker("stop", "--time", "60", worker.name)
            assert time.monotonic() - started < 30
            assert worker.inspect()["State"]["ExitCode"] == 0
        finally:
            run("docker", "kill", worker.name, check=False)


def test_scratch_beyond_the_containers_memory_is_an_error_and_not_a_kill(stack):
    with stack.connect():
        kept = tt.arange(5)
        square = tt.ones(1, 1).expand(16_000, 16_000)  # Its factorisation cannot work in tiles.
        with pytest.raises(tt.OutOfMemoryError, match="scratch"):
            tt.linalg.det(square).item()
        assert kept.tolist() == [0, 1, 2, 3, 4]


def test_with_nothing_set_compose_builds_as_the_dockerfile_would(monkeypatch):
    dockerfile = (ROOT / "docker/Dockerfile").read_text()
    for name in ("BASE_IMAGE", "WHEELS"):
        monkeypatch.delenv(name)
        default = re.search(rf"^ARG {name}=(.+)", dockerfile, re.MULTILINE)[1]
        assert f"{name}: {default}\n" in compose("config")


def test_the_gpu_variant_gives_each_worker_a_card_of_its_own():
    """This reads the files as Compose does. It starts nothing."""
    files = ["-f", "docker-compose.yml", "-f", "docker-compose.gpu.yml"]
    words = compose(*files, "config").replace("'", "").replace('"', "").split()
    assert [words[at + 2] for at, word in enumerate(words) if word == "device_ids:"] == ["0", "1"]


def test_one_name_attaches_to_every_replica_once_in_a_stable_order(stack):
    try:
        stack.up("WORKERS=3")
        assert len(stack.workers) == 3
        addresses = " ".join(worker.address for worker in stack.workers)
        assert stack.run_master(LIST_WORKERS, "--rm").splitlines() == [addresses] * 10
    finally:
        stack.up()
