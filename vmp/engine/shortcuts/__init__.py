"""Shortcuts that recognise a model's shape. Each reaches the fixed point of the general updates, only sooner."""
