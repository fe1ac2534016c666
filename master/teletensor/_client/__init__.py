"""One worker's connection, commands and transfers. It deals in storages and layouts only."""
