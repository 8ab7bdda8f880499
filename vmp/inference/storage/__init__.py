"""Fits as files: the model and q in the user's terms, with no code inside. docs/saving.md has the format."""

from .checkpoints import checkpoint
from .fits import load, read, save

__all__ = ["checkpoint", "load", "read", "save"]
