"""A Hugging Face model, from its folder. Only `loading.py` and `calls.py` import transformers."""
