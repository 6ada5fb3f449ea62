"""Sizes that depend on the data. docs/padding.md has the idea, and propagation.py the pass."""
