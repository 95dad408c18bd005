"""Pretrained transformers, read from checkpoints in the format of the Transformers library."""
