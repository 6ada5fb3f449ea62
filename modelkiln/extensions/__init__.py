"""The operator's own libraries inside a job: TensorRT plugins, and custom operators of torch."""
