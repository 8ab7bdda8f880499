"""Integrals over one or a few numbers, for many rows at once."""
