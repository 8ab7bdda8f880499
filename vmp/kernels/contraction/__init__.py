"""Planning a product of arrays, and the cached tensors that evaluate it."""
