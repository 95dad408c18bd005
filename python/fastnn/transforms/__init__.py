"""Transformations of the user's functions."""
