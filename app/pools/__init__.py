"""Workers, and the pools that they form."""
