"""The service and the command line. Nothing here imports torch."""
