"""The `dlc` target: a Qualcomm DLC file, written by ONNX Runtime's QNN provider."""
