"""The posterior of a conditioned fit: a weighted sum of ordinary ones."""
