"""The expectation of a user's log-density, and its gradient, from the moments of its inputs."""
