"""Data beyond one pass, one memory or one machine: the same graph, run on pieces of one plate."""
