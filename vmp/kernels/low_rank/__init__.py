"""Solvers for the two usual shapes of factor model, whose answers start a run."""
