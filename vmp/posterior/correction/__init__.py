"""Linear response as part of the posterior: under `q="auto"`, every read of a fit goes through it."""
