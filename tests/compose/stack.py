"""The Compose project that tests/compose/run has set up, and the faults that Docker can cause."""

import json
import os
import shlex
import subprocess
from ipaddress import ip_address
from pathlib import Path

import teletensor as tt
from tests.support.workers import eventually

ROOT = Path(__file__).parents[2]


def run(*command, check=True):
    done = subprocess.run(
        command, cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0 or not check, f"{command}\n{done.stdout}{done.stderr}"
    return done


def docker(*arguments):
    return run("docker", *arguments).stdout.strip()


def compose(*arguments):
    return run(*shlex.split(os.environ["COMPOSE"]), *arguments).stdout.strip()


class Container:
    def __init__(self, name):
        self.name = name
        ((self._network, settings),) = self.inspect()["NetworkSettings"]["Networks"].items()
        self.host = settings["IPAddress"]
        self.address = f"tcp://{self.host}:7711"
        with open(os.environ["VOLUME_LIST"], "a") as made:
            print(*(mount.get("Name", "") for mount in self.inspect()["Mounts"]), file=made)

    def inspect(self):
        return json.loads(docker("inspect", self.name))[0]

    def health(self):
        return self.inspect()["State"]["Health"]

    def log(self):
        done = run("docker", "logs", self.name)
        return done.stdout + done.stderr

    def kill(self):
        docker("kill", self.name)

    def freeze(self):
        docker("pause", self.name)

    def cut_off(self):
        docker("network", "disconnect", self._network, self.name)

    def restore(self):
        """Undoes any of the three faults. Docker gives back the address, as the lowest free one."""
        now = self.inspect()
        if now["State"]["Paused"]:
            docker("unpause", self.name)
        if not now["NetworkSettings"]["Networks"]:
            docker("network", "connect", "--alias", "worker", self._network, self.name)
        if not now["State"]["Running"]:
            docker("start", self.name)
            eventually(lambda: self.health()["Status"] == "healthy", 60)
        assert Container(self.name).host == self.host


class Stack:
    def __init__(self):
        self.demo_output = self.up()
        self.token = Path(os.environ["TOKEN_FILE"]).read_text()

    def up(self, *settings):
        output = run("make", "--silent", "up", *settings).stdout
        containers = map(Container, compose("ps", "--quiet", "worker").split())
        self.workers = sorted(containers, key=lambda worker: ip_address(worker.host))
        return output

    def connect(self, **options):
        """From the test's own process, which reaches the containers over their bridge."""
        return tt.connect(*(worker.address for worker in self.workers), token=self.token, **options)

    def run_master(self, source, *options):
        """Runs Python source in a new container of the master service."""
        return compose("run", "-T", "--no-deps", *options, "master", "python", "-c", source)
