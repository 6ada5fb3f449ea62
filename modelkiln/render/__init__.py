"""A report in its three forms: JSON with a schema, text for a terminal, and Markdown."""
