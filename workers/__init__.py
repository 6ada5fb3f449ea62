"""Claims work, runs the converter on it, and records what it emits."""
