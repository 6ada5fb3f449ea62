"""Saves a live module as a file that the service takes. Only this package imports torch."""
