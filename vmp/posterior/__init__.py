"""What a fit answers: marginals, predictions, samples, linear response, summaries and checks."""
