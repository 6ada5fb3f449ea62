"""Conversions: submitting, following and recording them."""
