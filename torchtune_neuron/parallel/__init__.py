"""Shards a finished model over devices. The model's own code does not know how it is sharded."""
