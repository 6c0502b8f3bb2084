"""Errors, spans and the reader protocol. Imports no other layer."""
