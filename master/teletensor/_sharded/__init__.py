"""One tensor over many workers. Workers know nothing of it: to them each shard is a tensor.

`backing` has the views, `placement` has creation, and `strategy` decides how an op runs: shard by
shard (`aligning`), by a way of its own that combines shards (`across_*`), or on one worker
(`gathering`). All of them move data with `moving`.
"""
