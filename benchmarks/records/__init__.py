"""JSONL, Parquet and arrays in memory."""
