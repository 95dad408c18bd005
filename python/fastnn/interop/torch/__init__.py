"""Imports weights from PyTorch."""
