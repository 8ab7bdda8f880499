"""From a log-density to a polynomial in expected statistics."""
