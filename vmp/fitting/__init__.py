"""A run of coordinate ascent: its start, stopping, acceleration and search, and the `Fit` that it returns."""
