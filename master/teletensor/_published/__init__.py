"""Snapshots that are shared by name. docs/publishing.md has the protocol."""

from teletensor._published.reading import Published, get, published
from teletensor._published.writing import publish, unpublish

__all__ = ["Published", "get", "publish", "published", "unpublish"]
