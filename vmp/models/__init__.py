"""Ready-made models. Each function returns an ordinary graph."""
