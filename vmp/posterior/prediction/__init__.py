"""Predictions, scores and forecasts."""
