"""Takes a verified float32 graph to fp16, bf16 or int8."""
