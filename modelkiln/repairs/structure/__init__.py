"""Rules about control flow, sequences, ranks and types."""
