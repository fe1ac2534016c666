"""Versions that are shared by name. docs/protocol-published.md has the protocol."""

from teletensor._published.listing import Published, published
from teletensor._published.reading import get
from teletensor._published.rebalancing import rebalance
from teletensor._published.tables import append, delete, upsert
from teletensor._published.writing import publish, unpublish

__all__ = [
    "Published",
    "append",
    "delete",
    "get",
    "publish",
    "published",
    "rebalance",
    "unpublish",
    "upsert",
]
