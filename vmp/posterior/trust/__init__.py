"""How far to trust a fit: `fit.check()` and `fit.psis()`."""
