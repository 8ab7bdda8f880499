"""Exact inference over discrete nodes: an elimination order, the tree that it gives, and propagation on that tree."""
