import re
import subprocess
import sys
import urllib.request

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import teletensor as tt
from tests.support.workers import run_program


def url_of(worker):
    return re.search(r"serving metrics on (http://127\.0\.0\.1:[1-9]\d*/metrics)", worker.log())[1]


def scrape(worker):
    """Values by name, with a sample's labels after it."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url_of(worker), timeout=60) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        " ".join([sample.name.removeprefix("teletensor_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def test_the_figures_follow_what_a_client_does(pair, backend):
    worker = pair[0]
    before = scrape(worker)
    with worker.connect() as cluster:
        x = tt.tensor(np.ones(2**18, np.float32))
        x.numpy()
        tt.zeros(2**25)
        with pytest.raises(tt.OutOfMemoryError):
            cluster.synchronize()
        cluster.synchronize()
        during = scrape(worker)
    grown = {name: during[name] - before[name] for name in before}

    assert during.keys() == before.keys()
    assert during[f"worker_info {backend} {cluster.devices[0].hardware}"] == 1
    assert during["memory_allocated_bytes"] == 2**20
    assert during["memory_limit_bytes"] == 64 << 20 < during["memory_capacity_bytes"]
    assert (during["clients connected"], during["clients gone"]) == (1, 0)
    assert (during["storages"], during["queued_commands"]) == (1, 0)
    assert 2**20 < grown["received_bytes_total"] < 2**21
    assert 2**20 < grown["sent_bytes_total"] < 2**21
    assert grown["commands_total"] >= 4
    assert grown["command_failures_total memory"] >= 1
    assert during["command_failures_total internal"] == 0
    assert scrape(worker)["clients connected"] == 0


def test_a_port_that_is_taken_stops_the_worker_with_one_line(pair):
    taken = url_of(pair[0]).split("/")[2]
    command = [sys.executable, "-m", "teletensor_worker", "--backend", "numpy"]
    command += ["--bind", "127.0.0.1:0", "--metrics-bind", taken]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(
        rf"teletensor-worker: cannot serve metrics on .*{taken}.* in use\n", done.stderr
    )


def test_neither_end_imports_these_libraries_before_it_needs_them():
    program = """
        import sys, teletensor._cli, teletensor_worker.cli
        print(*{"prometheus_client", "rich", "safetensors", "tqdm"} & sys.modules.keys())
    """
    assert run_program(program) == "\n"
