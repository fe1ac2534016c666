"""Cluster, and the ways to open one."""
