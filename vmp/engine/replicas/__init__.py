"""Many copies of q, swept side by side, so that a small model's starts share the interpreter's time."""
