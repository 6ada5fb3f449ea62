"""The loops that recover lost work and remove what is old."""
