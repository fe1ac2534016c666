"""The daemon: its sockets, its threads, and whose turn it is."""
