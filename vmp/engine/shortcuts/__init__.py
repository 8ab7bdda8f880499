"""The code that recognises a model's shape. docs/architecture.md lists each shortcut."""
