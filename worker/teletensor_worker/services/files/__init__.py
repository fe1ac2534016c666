"""Reads and writes files under --data-dir."""

from teletensor_worker.services.files.folder import DataDir as DataDir
from teletensor_worker.services.files.folder import parse_formats as parse_formats
from teletensor_worker.services.files.service import FileService as FileService
