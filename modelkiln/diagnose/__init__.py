"""Looks into a failed conversion, in a child of its own. docs/diagnosis.md describes how."""
