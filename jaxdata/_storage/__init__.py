"""Bytes: finding, mapping, reading ahead and writing files. Imports base."""
