"""Shortcuts that recognise a model's shape. Each only saves time, and docs/architecture.md lists them."""
