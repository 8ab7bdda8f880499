"""Compiling a graph into blocks; beliefs, messages, residuals and the ELBO."""
