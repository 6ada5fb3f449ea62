"""Saves a live module as a file that the service takes. Only this package imports torch."""

from modelkiln_client.saving.choosing import save, signature, unwrapped

__all__ = ["save", "signature", "unwrapped"]
