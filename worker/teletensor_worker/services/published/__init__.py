"""Snapshots that outlive their client. docs/publishing.md has the protocol and the stored form."""

from teletensor_worker.services.published.catalog import Catalog
from teletensor_worker.services.published.service import PublishService

__all__ = ["Catalog", "PublishService"]
