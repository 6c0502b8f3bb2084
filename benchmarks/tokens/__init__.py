"""Windows of token shards."""
