"""Errors, argument readers and the arithmetic of views. Nothing here knows of workers."""
