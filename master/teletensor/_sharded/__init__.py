"""One tensor over many workers. Workers know nothing of it: to them each shard is a tensor.

`backing` has the views, `placement` has creation, `strategy` decides how an op runs, and the
`across_*` modules have the ops that combine elements from different shards.
"""
