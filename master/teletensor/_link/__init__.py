"""Talking to one worker: a `Link` keeps a `Session` going over a series of `Connection`s."""
