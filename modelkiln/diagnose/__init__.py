"""Failure codes, and the places in the user's code that they point at."""
