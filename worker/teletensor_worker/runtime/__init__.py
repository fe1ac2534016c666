"""Memory, and the storages in it."""
