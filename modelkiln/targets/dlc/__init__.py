"""The `dlc` target."""
