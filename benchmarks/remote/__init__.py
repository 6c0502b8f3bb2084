"""Token shards in an S3 server."""
