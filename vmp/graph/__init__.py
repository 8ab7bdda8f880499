"""The structure of a model: plates, nodes, expressions and the factor protocol. No inference state."""
