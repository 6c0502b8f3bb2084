"""Megatron's .bin and .idx pairs, and their dialects. docs/formats.md has the layout."""
