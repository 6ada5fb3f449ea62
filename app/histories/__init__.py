"""The jobs that share a name or a label, as one model's checkpoints over time."""
