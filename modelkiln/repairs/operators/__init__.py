"""Rules about single operators. All of them keep the model's inputs, outputs and values."""
