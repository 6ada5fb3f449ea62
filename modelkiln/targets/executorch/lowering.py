"""Lowers an exported program for XNNPACK."""
