"""The installed libraries inside a job: TensorRT plugins, and custom operators of torch."""
