"""The search for the best of several optima."""
