"""Runs one client's commands, in order."""
