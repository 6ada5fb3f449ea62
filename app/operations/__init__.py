"""What an operator does to a whole service: check it, migrate it, back it up and restore it."""
