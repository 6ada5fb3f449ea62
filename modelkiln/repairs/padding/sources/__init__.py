"""The operators that make a count."""

from modelkiln.repairs.padding.sources import distinct, selection, suppression

__all__ = ["distinct", "selection", "suppression"]
