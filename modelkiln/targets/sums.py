"""What both edge targets know of kernels that add one term after another, in float32."""

MOST_TERMS = 2**14
"""Up to so many equal terms, such a sum is within 2.5e-4 of the true one."""
EXACT_IN_FLOATS = 2**24
"""A float32 holds every integer up to this one."""
