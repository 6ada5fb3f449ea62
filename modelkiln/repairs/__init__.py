"""Rewrites of what a target refuses. rule.py has their interface, and registry.py finds them."""
