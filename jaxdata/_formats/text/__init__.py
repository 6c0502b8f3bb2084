"""Formats whose records are runs of text: JSON, JSONL, CSV, TSV and plain lines."""
