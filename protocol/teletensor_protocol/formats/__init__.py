"""File formats, a block at a time, for master and worker alike.

Nothing here maps a tensor into memory: mapped pages count against a process, and a file that is
cut short under a mapping kills it. Each format's library is imported on first use.
"""
