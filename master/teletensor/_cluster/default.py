"""Opens a cluster for a program that makes tensors without having opened one."""

import os

from teletensor._cluster.cluster import Cluster
from teletensor._cluster.connect import WORKERS_VARIABLE, connect
from teletensor._cluster.local import local


def open_default() -> Cluster:
    return connect() if os.environ.get(WORKERS_VARIABLE, "").strip() else local()
