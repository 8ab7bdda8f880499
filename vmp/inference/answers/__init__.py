"""What a fit answers: predictions, scores, forecasts, joint samples and checks."""
