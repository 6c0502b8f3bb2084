"""Mixtures and packing."""
