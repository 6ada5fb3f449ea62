"""Rewrites of what a target refuses. Start with rule.py and loop.py."""
