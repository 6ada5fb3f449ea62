"""What makes a command exit with 2."""


class WrongCall(Exception):
    """A fault in the call itself, found before any work."""
