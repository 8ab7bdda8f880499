"""Message rules other than VMP, whose messages are stored. `base.py` is the contract, and `kinds.py` the list."""
