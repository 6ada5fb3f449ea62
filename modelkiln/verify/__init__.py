"""Test inputs, the reference outputs, and comparison with them."""
