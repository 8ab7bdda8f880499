"""Compiled passes over the assignments of mixtures and topic models."""
