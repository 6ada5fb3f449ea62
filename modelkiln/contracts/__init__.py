"""The values that cross a process boundary. Nothing here imports torch."""
