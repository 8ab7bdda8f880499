"""The first beliefs of a run."""
