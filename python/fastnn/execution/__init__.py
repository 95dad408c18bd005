"""Compiled functions, and batched inference on them."""
