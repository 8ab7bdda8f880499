"""Jumps between sweeps, which shorten a slow run."""
