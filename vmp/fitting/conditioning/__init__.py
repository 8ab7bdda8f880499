"""Conditioning: q(theta) q(rest | theta), over the few variables whose uncertainty matters."""
