"""The table of what each release of classic TensorRT takes, for one that is not installed."""
