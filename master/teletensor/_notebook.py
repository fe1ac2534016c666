"""Clusters and tensors as HTML, for notebooks."""

import html

from teletensor._cluster import Cluster
from teletensor._tensor import Tensor


def cluster_html(cluster: Cluster) -> str:
    return f"<pre>{html.escape(repr(cluster))}</pre>"


def tensor_html(x: Tensor) -> str:
    return f"<pre>{html.escape(str(x))}</pre>"
