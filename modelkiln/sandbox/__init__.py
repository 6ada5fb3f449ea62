"""Keeps models out of the caller's process.

Loading a model can run anything, and the exporters abort the process on some. So each model gets
a child of its own, forked from a warm parent that has already paid for the imports.
"""
