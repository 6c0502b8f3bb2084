"""Formats that hold token ids end to end. Each opens as a `Shard`, and all are read alike."""
