"""Versions that outlive their client. See docs/protocol-published.md and docs/storage.md."""

from teletensor_worker.services.published.catalog import Catalog
from teletensor_worker.services.published.service import PublishService

__all__ = ["Catalog", "PublishService"]
