"""A package, so that pytest ends its workers after its last test."""
