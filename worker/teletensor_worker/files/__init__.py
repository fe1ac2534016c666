"""Reads and writes files under --data-dir."""

from teletensor_worker.files.folder import DataDir as DataDir
from teletensor_worker.files.service import FileService as FileService
