"""What master and worker agree on: messages, dtypes, layouts and the table of ops. No I/O.

The wire format, in docs/protocol.md, is public. This code is not.
"""
