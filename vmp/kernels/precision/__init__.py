"""Gaussians that are known by a large, sparse precision matrix."""
