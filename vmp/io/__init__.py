"""Fits as files: the model and q in the user's terms, with no code inside. docs/saving.md has the format."""
