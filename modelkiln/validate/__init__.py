"""Runs what was built, against the model's own results."""
